//! Numbers that tell one process, or one copy of the library, from another.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Differs between forked siblings, and neither blocks nor fails. Not for secrets.
pub fn random_u32() -> u32 {
    let mut noise = 0u64;
    // Unlike the C library's wrapper, the system call is no cancellation point.
    // SAFETY: writes at most the bytes of `noise`.
    unsafe { libc::syscall(libc::SYS_getrandom, &raw mut noise, size_of_val(&noise), libc::GRND_NONBLOCK) };
    // The rest serves where the kernel declines, as it does early in a boot.
    let mut hasher = DefaultHasher::new();
    (noise, std::process::id(), std::time::Instant::now(), random_u32 as fn() -> u32).hash(&mut hasher);
    hasher.finish() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::process::status_of_child;

    #[test]
    fn forked_siblings_draw_different_numbers() {
        random_u32();
        let drawn: Vec<_> = (0..8).map(|_| status_of_child(|| random_u32() as u8)).collect();
        assert!(drawn.iter().any(|number| *number != drawn[0]));
    }
}
