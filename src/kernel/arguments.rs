//! A launch's arguments: checking them, lending their tensors, and passing them to the driver.

use crate::error::{Result, Status};
use crate::framework::{Arg, Framework, Layout, Owner, Parameter, Signature};
use crate::memory::{Access, Engine, Lane, Use, View};
use crate::tensor::{Held, Loan, Operand, Site, Tensor};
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
    fn fits(&self, parameter: Parameter) -> bool {
        match (self, parameter) {
            (Self::Memory(..) | Self::Tensor(..), Parameter::Memory) | (Self::Local(_), Parameter::Local) => {
                true
            }
            (Self::Memory(..) | Self::Tensor(..), Parameter::Sized(size)) => size == size_of::<usize>(),
            (Self::Value(bytes), Parameter::Value(size)) => size.is_none_or(|size| size == bytes.len()),
            (Self::Value(bytes), Parameter::Sized(size)) => size == bytes.len(),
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
fn describe(parameter: Parameter) -> String {
    match parameter {
        Parameter::Memory => "memory".into(),
        Parameter::Local => "local memory".into(),
        Parameter::Value(None) => "a value".into(),
        Parameter::Value(Some(size)) => format!("a value of {size} bytes"),
        Parameter::Sized(size) => format!("{size} bytes"),
        Parameter::Other(kind) => format!("{kind}, which Coaster cannot pass"),
    }
}

#[inline]
pub fn check(args: &[Argument], signature: &Signature, engine: &Arc<Engine>) -> Result {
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
    let passed = || {
        args.iter()
            .enumerate()
            .filter(|(_, arg)| signature.local_is_parameter || !matches!(arg, Argument::Local(_)))
    };
    ensure!(
        passed().count() == parameters.len(),
        InvalidArgument,
        "it takes {} arguments, not {}",
        parameters.len(),
        passed().count()
    );
    let misfit = passed().zip(parameters).find(|((_, arg), parameter)| !arg.fits(**parameter));
    misfit.map_or(Ok(()), |((index, arg), parameter)| {
        Err(error!(
            InvalidArgument,
            "argument {index} is {}, but the parameter takes {}",
            arg.describe(),
            describe(*parameter)
        ))
    })
}

#[inline]
fn check_memory(operand: &Operand, access: Access, engine: &Arc<Engine>) -> Result {
    operand.peek(|view| {
        let (owner, is_native) = (view.allocation.engine(), engine.device.framework == Framework::Native);
        let is_reachable = Arc::ptr_eq(owner, engine) || (is_native && view.place().host().is_some());
        ensure!(
            is_reachable,
            WrongBackend,
            "the memory is on {}, not in this context of {}",
            owner.device,
            engine.device
        );
        view.all(access).map(drop)
    })
}

enum Bytes {
    Memory(Held),
    Tensor(View),
}

/// The memory and tensor arguments, held for the launch.
#[derive(Default)]
pub struct Bound {
    bytes: SmallVec<[(Bytes, Access); 4]>,
    loans: SmallVec<[Loan; 4]>,
}

impl Bound {
    #[inline]
    pub fn lend(&mut self, args: &[Argument], site: &Arc<Site>) -> Result {
        for arg in args {
            if let Argument::Tensor(tensor, access) = arg {
                self.loans.push(tensor.reserve(site, *access)?);
            }
        }
        // Only now, since a later loan may have moved an earlier one.
        let mut loans = self.loans.iter();
        self.bytes.extend(args.iter().filter_map(|arg| match arg {
            Argument::Memory(operand, access) => Some((Bytes::Memory(operand.clone().hold(false)), *access)),
            Argument::Tensor(_, access) => Some((Bytes::Tensor(loans.next()?.view(false)), *access)),
            _ => None,
        }));
        Ok(())
    }

    #[inline]
    pub fn uses(&self) -> impl Iterator<Item = Result<Use<'_>>> {
        self.bytes.iter().map(|(bytes, access)| match bytes {
            Bytes::Memory(held) => held.all(*access),
            Bytes::Tensor(view) => view.all(*access),
        })
    }

    #[inline]
    pub fn commit(&mut self) {
        self.loans.iter_mut().for_each(Loan::commit);
    }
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
    lane: &Lane,
    args: &[Argument],
    uses: &[Use],
    launch: impl FnOnce(&[Arg]) -> Result,
) -> Result {
    let (mut owners, mut stand_ins, mut uses) = (Vec::<Owner>::new(), Vec::new(), uses.iter());
    let mut passed = SmallVec::<[Arg; 8]>::new();
    for arg in args {
        passed.push(match arg {
            Argument::Value(bytes) => Arg::Value(bytes),
            Argument::Local(size) => Arg::Local(*size),
            _ => {
                let used = uses.next().expect("each has a use");
                Arg::Memory(match used.expose_to(&*lane.engine.context) {
                    Ok((raw, None)) => raw,
                    Ok((raw, Some(owner))) => {
                        owners.push(owner);
                        raw
                    }
                    Err(error) if error.status() == Status::Unsupported => {
                        stand_in(lane, used, &mut stand_ins)?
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
        .try_for_each(|stand_in| copy_box(lane, &stand_in.original, &stand_in.copy))
}

#[cold]
fn stand_in(lane: &Lane, used: &Use, stand_ins: &mut Vec<StandIn>) -> Result<usize> {
    let (original, writes) = (Layout::linear(used.place(), used.range.len()), used.access.writes());
    if let Some(twin) = stand_ins.iter_mut().find(|twin| twin.original == original) {
        twin.writes |= writes;
        return Ok(twin.raw);
    }
    let copy = Layout::linear(lane.scratch(original.size())?, original.size());
    copy_box(lane, &copy, &original)?;
    stand_ins.push(StandIn { original, copy, raw: copy.place.address(), writes });
    Ok(copy.place.address())
}
