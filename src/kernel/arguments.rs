//! A launch's arguments: checking them, and passing them to the driver.
#![allow(unsafe_code)]

use crate::error::{Result, Status};
use crate::framework::{Arg, Framework, Layout, Owner, ParameterKind, Signature};
use crate::intervals::overlap;
use crate::mem::Operand;
use crate::memory::{Access, Allocation, Engine, Submission, Use, View};
use crate::tensor::{Dtype, Tensor};
use crate::transfer::copy_box;
use smallvec::SmallVec;
use std::sync::Arc;

pub enum Argument<'a> {
    Memory(Operand, Access),
    Tensor(Arc<Tensor>, Access),
    Value(&'a [u8]),
    Local(usize),
}

impl Argument<'_> {
    #[inline]
    fn fits(&self, parameter: ParameterKind) -> bool {
        match (self, parameter) {
            (Self::Memory(..) | Self::Tensor(..), ParameterKind::Memory)
            | (Self::Local(_), ParameterKind::Local) => true,
            (Self::Memory(..) | Self::Tensor(..), ParameterKind::Sized(size)) => size == size_of::<usize>(),
            (Self::Value(bytes), ParameterKind::Value(size)) => size.is_none_or(|size| size == bytes.len()),
            (Self::Value(bytes), ParameterKind::Sized(size)) => size == bytes.len(),
            _ => false,
        }
    }

    #[cold]
    fn describe(&self) -> String {
        match self {
            Self::Memory(..) => "memory".into(),
            Self::Tensor(..) => "a tensor".into(),
            Self::Value(bytes) => format!("a value of {} bytes", bytes.len()),
            Self::Local(size) => format!("{size} bytes of local memory"),
        }
    }
}

#[cold]
fn describe(parameter: ParameterKind) -> String {
    match parameter {
        ParameterKind::Memory => "memory".into(),
        ParameterKind::Local => "local memory".into(),
        ParameterKind::Value(None) => "a value".into(),
        ParameterKind::Value(Some(size)) => format!("a value of {size} bytes"),
        ParameterKind::Sized(size) => format!("{size} bytes"),
        ParameterKind::Other(kind) => format!("{kind}, which Coaster cannot pass"),
    }
}

#[inline]
pub fn check(
    args: &[Argument],
    dtypes: &[Option<Dtype>],
    signature: &Signature,
    engine: &Arc<Engine>,
) -> Result {
    let mut local_bytes = 0usize;
    for (index, arg) in args.iter().enumerate() {
        match arg {
            Argument::Local(size) => local_bytes = local_bytes.saturating_add(*size),
            Argument::Memory(operand, access) => check_memory(operand, *access, engine)
                .map_err(|why| why.during(format_args!("argument {index}")))?,
            _ => {}
        }
    }
    let most = signature.limits.local_bytes;
    ensure!(
        local_bytes <= most,
        InvalidArgument,
        "{local_bytes} bytes of local memory is more than the {most} available"
    );
    let Some(parameters) = &signature.parameters else { return Ok(()) };
    let is_passed = |arg: &Argument| signature.local_is_parameter || !matches!(arg, Argument::Local(_));
    let (count, mut parameters) = (args.iter().filter(|arg| is_passed(arg)).count(), parameters.iter());
    ensure!(
        count == parameters.len(),
        InvalidArgument,
        "it takes {} arguments, not {count}",
        parameters.len()
    );
    for (index, arg) in args.iter().enumerate() {
        if let Some(parameter) = is_passed(arg).then(|| parameters.next()).flatten() {
            super::types::check(index, arg, dtypes.get(index).copied().flatten(), parameter)?;
            ensure!(
                arg.fits(parameter.kind),
                InvalidArgument,
                "argument {index} is {}, but the parameter takes {}",
                arg.describe(),
                describe(parameter.kind)
            );
        }
    }
    Ok(())
}

fn check_memory(operand: &Operand, access: Access, engine: &Arc<Engine>) -> Result {
    let check = |allocation: &Allocation| {
        let (owner, is_native) = (allocation.engine(), engine.device.framework == Framework::Native);
        let is_reachable = Arc::ptr_eq(owner, engine) || (is_native && allocation.place.host().is_some());
        ensure!(
            is_reachable,
            WrongBackend,
            "the memory is on {}, not in this context of {}",
            owner.device,
            engine.device
        );
        Ok(())
    };
    operand.peek(|allocation| check(allocation))?;
    View::check_access(operand.is_read_only, operand.size, access)
}

/// Bytes that the driver cannot pass where they are, such as a view that OpenCL cannot align, and
/// their copy in scratch.
struct StandIn {
    original: Layout,
    copy: Layout,
    raw: usize,
    writes: bool,
}

/// Calls `launch` with the driver's form of the arguments. `uses` are those of memory and tensors.
#[inline]
pub fn with_driver_args(
    submission: &Submission,
    args: &[Argument],
    uses: &[Use],
    launch: impl FnOnce(&[Arg]) -> Result,
) -> Result {
    let (mut owners, mut stand_ins, mut remaining) = (Vec::<Owner>::new(), Vec::new(), uses.iter());
    let mut passed = SmallVec::<Arg, 8>::new();
    for arg in args {
        passed.push(match arg {
            Argument::Value(bytes) => Arg::Value(bytes),
            Argument::Local(size) => Arg::Local(*size),
            _ => {
                let used = remaining.next().expect("each has a use");
                Arg::Memory(match used.expose_to(&*submission.engine.context) {
                    Ok((raw, None)) => raw,
                    Ok((raw, Some(owner))) => {
                        owners.push(owner);
                        raw
                    }
                    Err(error) if error.status() == Status::Unsupported => {
                        stand_in(submission, used, uses, &mut stand_ins)?
                    }
                    Err(error) => return Err(error),
                })
            }
        });
    }
    launch(&passed)?;
    stand_ins
        .iter()
        .filter(|stand_in| stand_in.writes)
        // SAFETY: the launch uses the original, and the submission has leased the copy.
        .try_for_each(|stand_in| unsafe { copy_box(submission, &stand_in.original, &stand_in.copy) })
}

#[cold]
fn stand_in(
    submission: &Submission,
    used: &Use,
    uses: &[Use],
    stand_ins: &mut Vec<StandIn>,
) -> Result<usize> {
    let (original, writes) = (Layout::linear(used.place(), used.range.len()), used.access.writes());
    // Copying it back would undo what the kernel wrote through the other.
    let is_rival = |other: &&Use| {
        let is_overlapping =
            Arc::ptr_eq(other.allocation, used.allocation) && overlap(&other.range, &used.range);
        writes && other.access.writes() && is_overlapping && other.range != used.range
    };
    if let Some(other) = uses.iter().find(is_rival) {
        let (device, bytes) = (submission.engine.device, &used.range);
        return Err(error!(
            Unsupported,
            "{device} cannot align bytes {bytes:?}, which overlap bytes {:?} that the kernel also writes",
            other.range
        ));
    }
    if let Some(twin) = stand_ins.iter_mut().find(|twin| twin.original == original) {
        twin.writes |= writes;
        return Ok(twin.raw);
    }
    let copy = Layout::linear(submission.scratch(original.size())?, original.size());
    // SAFETY: the launch uses the original, and the submission has leased the copy.
    unsafe { copy_box(submission, &copy, &original) }?;
    stand_ins.push(StandIn { original, copy, raw: copy.place.address(), writes });
    Ok(copy.place.address())
}
