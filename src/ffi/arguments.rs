//! Checking the caller's pointers. Each is null or valid, as the header demands.

use crate::error::Result;
use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

/// Where a result goes. Checked before the work, and written only after it has succeeded.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline(always)]
    pub fn new(pointer: *mut T, name: &str) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| error!(InvalidArgument, "{name} is null"))
    }

    #[inline(always)]
    pub fn set(self, value: T) -> Result {
        // SAFETY: an exported function's caller vouches for every pointer that is not null.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

#[inline(always)]
pub fn reference<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    list(pointer, 1, name).map(|items| &items[0])
}

/// The address of `size` bytes of the caller's.
#[inline(always)]
pub fn bytes_at<T>(pointer: *const T, size: usize, name: &str) -> Result<usize> {
    ensure!(!pointer.is_null() || size == 0, InvalidArgument, "{name} is null, for {size} bytes");
    let fits =
        (pointer as usize).checked_add(size).is_some_and(|end| isize::try_from(end).is_ok()) || size == 0;
    ensure!(fits, OutOfRange, "{size} bytes at {name} ({pointer:p}) run past the end of memory");
    Ok(pointer as usize)
}

#[inline(always)]
pub fn list<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is null");
    // No process has more address space than this, so the count cannot be meant.
    let is_possible = count <= (1 << 47) / size_of::<T>();
    ensure!(is_possible, InvalidArgument, "{name} cannot have {count} items");
    ensure!(pointer.is_aligned(), InvalidArgument, "{name} ({pointer:p}) is misaligned");
    // SAFETY: an exported function's caller vouches for the items, for the length of its call.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

pub fn c_text<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: an exported function's caller vouches for a terminated string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

pub fn utf8<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    c_text(pointer)
        .map(CStr::to_str)
        .transpose()
        .map_err(|cause| error!(InvalidArgument, "{name} is not UTF-8: {cause}"))
}

#[inline(always)]
pub fn check_reserved(reserved: &[u64], name: &str) -> Result {
    ensure!(
        reserved.iter().all(|word| *word == 0),
        InvalidArgument,
        "{name}.reserved is {reserved:?}, not zero"
    );
    Ok(())
}

#[inline(always)]
pub fn check_flags(flags: u32, allowed: u32) -> Result {
    ensure!(
        flags & !allowed == 0,
        InvalidArgument,
        "flags {flags:#x} have bits {:#x}, which this call does not take",
        flags & !allowed
    );
    Ok(())
}

/// Writes as many items as fit, and reports how many there are.
pub fn write_list<T>(
    out: *mut T,
    capacity: usize,
    count: *mut usize,
    items: impl FnOnce() -> Result<Vec<T>>,
) -> Result {
    let count = Out::new(count, "count")?;
    ensure!(!out.is_null() || capacity == 0, InvalidArgument, "out is null, with a capacity of {capacity}");
    let items = items()?;
    count.set(items.len())?;
    items
        .into_iter()
        .take(capacity)
        .enumerate()
        .try_for_each(|(index, item)| Out::new(out.wrapping_add(index), "out")?.set(item))
}
