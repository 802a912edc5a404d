//! Keeping a launch's tensors and loans on its backend until it is under way.

use super::Argument;
use crate::error::{Result, Status};
use crate::mem::Held;
use crate::memory::{Access, Use};
use crate::tensor::{LaunchLoan, MemoryNode, Tensor};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::sync::Arc;

/// One for each tensor, in the order of the arguments.
type Loans<'a> = SmallVec<LaunchLoan<'a>, 4>;

fn tensors<'a>(args: &'a [Argument]) -> impl Iterator<Item = (&'a Tensor, Access)> {
    args.iter().filter_map(|arg| match arg {
        Argument::Tensor(tensor, access) => Some((&**tensor, *access)),
        _ => None,
    })
}

/// Calls `launch` with the uses of the arguments. It sets its flag once the kernel is under way.
/// A launch that `is_recorded` may never run, so it keeps even the bytes that it would discard.
#[inline]
pub fn with_uses(
    args: &[Argument],
    node: &Arc<MemoryNode>,
    is_recorded: bool,
    launch: impl FnOnce(&[Use], &mut bool) -> Result,
) -> Result {
    let mut loans = Loans::new();
    let mut lend_again = |(tensor, access)| {
        Tensor::try_lend_to_launch_again(tensor, node, access).map(|loan| loans.push(loan))
    };
    if !tensors(args).all(|tensor| lend_again(tensor).is_some()) {
        loans.clear();
        loans = lend_all(args, node, is_recorded)?;
    }
    let mut held = Vec::<Held>::new();
    for arg in args {
        if let Argument::Memory(operand, _) = arg
            && operand.allocation().is_none()
        {
            held.push(operand.clone().hold(false)?);
        }
    }

    let (mut uses, mut next_loan, mut next_held) = (SmallVec::<Use, 8>::new(), loans.iter(), held.iter());
    for arg in args {
        let (allocation, start, size, access) = match arg {
            Argument::Tensor(tensor, access) => {
                let (allocation, start) = next_loan.next().expect("each tensor has a loan").locate();
                (allocation, *start, tensor.range.len(), *access)
            }
            Argument::Memory(operand, access) => match operand.allocation() {
                Some(allocation) => (allocation, operand.offset, operand.size, *access),
                None => {
                    let view = next_held.next().expect("each loan is held");
                    (&view.allocation, view.offset, view.size, *access)
                }
            },
            _ => continue,
        };
        uses.push(Use { allocation, range: start..start + size, access });
    }
    let mut has_started = false;
    let result = launch(&uses, &mut has_started);
    drop(uses);
    loans.iter_mut().map(|loan| loan.end(has_started)).fold(result, Result::and)
}

#[inline(never)]
fn lend_all<'a>(args: &'a [Argument], node: &Arc<MemoryNode>, is_recorded: bool) -> Result<Loans<'a>> {
    let kept = |access| if is_recorded && access == Access::Discard { Access::ReadWrite } else { access };
    let mut wanted: SmallVec<_, 8> =
        tensors(args).map(|(tensor, access)| (tensor, kept(access))).enumerate().collect();
    // What is fetched comes before what is overwritten, and a whole before its slices.
    wanted.sort_by_key(|(_, (tensor, access))| (*access == Access::Discard, Reverse(tensor.range.len())));
    let all: SmallVec<&Tensor, 8> = wanted.iter().map(|(_, (tensor, _))| *tensor).collect();
    // Room for one argument must not be made by evicting a later one.
    all.iter().skip(1).for_each(|tensor| tensor.touch(node));
    let lend = || -> Result<Vec<_>> {
        wanted
            .iter()
            .map(|(index, (tensor, access))| Ok((*index, tensor.lend_to_launch(node, *access)?)))
            .collect()
    };
    let mut loans = match lend() {
        Err(error) if error.status() == Status::OutOfMemory => {
            all.iter().try_for_each(|tensor| tensor.evict_larger_replicas(node))?;
            all.iter().try_for_each(|tensor| tensor.make_room_with(&all, node))?;
            lend()
        }
        result => result,
    }?;
    loans.sort_by_key(|(index, _)| *index);
    loans.into_iter().map(|(_, mut loan)| loan.begin_use().map(|()| loan)).collect()
}
