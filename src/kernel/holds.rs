//! Keeping a launch's tensors on its backend until it is under way.

use super::Argument;
use crate::error::{Result, Status};
use crate::memory::{Access, Allocation, Use, View};
use crate::tensor::{Backing, BriefLoan, Latch, MemoryNode, Operand, Tensor};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::sync::Arc;

pub type Uses<'a> = SmallVec<[Use<'a>; 8]>;

fn is_held(arg: &Argument) -> bool {
    matches!(arg, Argument::Tensor(..) | Argument::Memory(Operand { backing: Backing::Loan(_), .. }, _))
}

/// The use of each memory and tensor argument. `locate` gives where those that are held start.
#[inline(always)]
fn list_uses<'a>(
    args: &'a [Argument],
    mut locate: impl FnMut(&'a Argument) -> (&'a Allocation, usize),
) -> Uses<'a> {
    let mut uses = Uses::new();
    for arg in args {
        let ((allocation, start), offset, size, access) = match arg {
            Argument::Memory(Operand { backing: Backing::Allocation(held), offset, size, .. }, access) => {
                ((&**held, 0), *offset, *size, access)
            }
            Argument::Memory(Operand { offset, size, .. }, access) => (locate(arg), *offset, *size, access),
            Argument::Tensor(tensor, access) => (locate(arg), 0, tensor.range.len(), access),
            _ => continue,
        };
        uses.push(Use { allocation, range: start + offset..start + offset + size, access: *access });
    }
    uses
}

/// Calls `launch` with the uses of the arguments. It sets its flag once the kernel is under way.
#[inline(always)]
pub fn with_uses(
    args: &[Argument],
    node: &Arc<MemoryNode>,
    is_queued: bool,
    launch: impl FnOnce(&[Use], &mut bool) -> Result,
) -> Result {
    let (mut latches, mut loans, mut has_started) = (SmallVec::<[Latch; 4]>::new(), Loans::default(), false);
    let is_latched = args.iter().filter(|arg| is_held(arg)).all(|arg| match arg {
        Argument::Tensor(tensor, access) if is_queued => {
            Latch::try_take(tensor, node, *access).map(|latch| latches.push(latch)).is_some()
        }
        _ => false,
    });
    if !is_latched {
        latches.clear();
        loans.take(args, node)?;
    }
    let (mut latches, mut views) = (latches.iter_mut(), loans.views.iter());
    let uses = list_uses(args, |arg| match (arg, latches.next()) {
        (Argument::Tensor(tensor, _), Some(latch)) => latch.locate(tensor),
        _ => views.next().map(|view| (&*view.allocation, view.offset)).expect("each has a view"),
    });
    let result = launch(&uses, &mut has_started);
    drop(uses);
    if has_started {
        loans.loans.iter_mut().for_each(|(_, loan)| loan.commit());
    }
    result
}

#[derive(Default)]
struct Loans<'a> {
    /// By the index of their argument. Dropped first: the views keep them from moving before their
    /// writes have taken effect.
    loans: Vec<(usize, BriefLoan<'a>)>,
    /// One for each argument that is held.
    views: Vec<View>,
}

impl<'a> Loans<'a> {
    #[inline(never)]
    fn take(&mut self, args: &'a [Argument], node: &Arc<MemoryNode>) -> Result {
        let tensor = |(index, arg): (usize, &'a Argument)| match arg {
            Argument::Tensor(tensor, access) => Some((index, &**tensor, *access)),
            _ => None,
        };
        let mut tensors: SmallVec<[(_, &Tensor, _); 8]> =
            args.iter().enumerate().filter_map(tensor).collect();
        // What is fetched comes before what is overwritten, and a whole before its slices.
        tensors.sort_by_key(|(_, tensor, access)| (*access == Access::Discard, Reverse(tensor.range.len())));
        // Room for one argument must not be made by evicting a later one.
        tensors.iter().skip(1).for_each(|(_, tensor, _)| tensor.touch(node));
        let reserve = || {
            tensors
                .iter()
                .map(|(index, tensor, access)| Ok((*index, tensor.reserve(node, *access)?)))
                .collect::<Result<_>>()
        };
        self.loans = match reserve() {
            Err(error) if error.status() == Status::OutOfMemory => {
                let all: Vec<_> = tensors.iter().map(|(_, tensor, _)| *tensor).collect();
                all.iter().try_for_each(|tensor| tensor.leave_larger_rooms(node))?;
                all.iter().try_for_each(|tensor| tensor.make_room_with(&all, node)).and_then(|()| reserve())
            }
            result => result,
        }?;
        // Only now, since a later loan may have moved an earlier one.
        self.loans.sort_by_key(|(index, _)| *index);
        let mut loans = self.loans.iter();
        self.views.extend(args.iter().filter_map(|arg| match arg {
            Argument::Tensor(..) => loans.next().map(|(_, loan)| loan.view(false)),
            Argument::Memory(Operand { backing: Backing::Loan(loan), .. }, _) => Some(loan.view(false)),
            _ => None,
        }));
        Ok(())
    }
}
