//! Sets of CPUs, and the threads that they confine.

use std::fmt;

const WORDS: usize = libc::CPU_SETSIZE as usize / 64;

/// Laid out as the kernel's mask.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct CpuSet(pub(super) [u64; WORDS]);

impl CpuSet {
    pub const CAPACITY: usize = WORDS * 64;
    pub(super) const WORDS: usize = WORDS;

    /// Fails with the reason.
    pub fn of(cpus: impl IntoIterator<Item = usize>) -> Result<Self, String> {
        let mut set = Self::default();
        for cpu in cpus {
            *set.0.get_mut(cpu / 64).ok_or_else(|| format!("there is no CPU {cpu}"))? |= 1 << (cpu % 64);
        }
        Ok(set)
    }

    /// Reads a list as `taskset -c` does, such as `0-3,8,16-31:2`. Fails with the reason.
    pub fn parse(list: &str) -> Result<Self, String> {
        list.split(',').try_fold(Self::default(), |set, item| {
            let malformed = || format!("{:?} is no CPU number or range, such as 2 or 4-7", item.trim());
            let number = |text: &str| text.trim().parse::<usize>().map_err(|_| malformed());
            let (range, step) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(malformed());
            }
            Ok(set.union(Self::of((first..=last).step_by(step))?))
        })
    }

    /// Where a thread may run. The id 0 stands for this one.
    pub fn of_thread(id: i32) -> Option<Self> {
        let mut set = Self::default();
        // SAFETY: the mask is plain data of the size given.
        let code = unsafe { libc::sched_getaffinity(id, size_of_val(&set.0), set.0.as_mut_ptr().cast()) };
        (code == 0).then_some(set)
    }

    /// The kernel leaves out the CPUs that the thread's cpuset lacks. False if none is left.
    pub fn confine(&self, thread_id: i32) -> bool {
        // SAFETY: the mask is plain data of the size given.
        unsafe { libc::sched_setaffinity(thread_id, size_of_val(&self.0), self.0.as_ptr().cast()) == 0 }
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn without(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & !other.0[word]))
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..Self::CAPACITY).filter(|cpu| self.0[cpu / 64] >> (cpu % 64) & 1 == 1)
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_taskset_reads_them() {
        let read = |list| CpuSet::parse(list).map(|set| set.iter().collect::<Vec<_>>());
        assert_eq!(read("3"), Ok(vec![3]));
        assert_eq!(read("8, 0 - 2 ,1"), Ok(vec![0, 1, 2, 8]));
        assert_eq!(read("62-68:3,1023"), Ok(vec![62, 65, 68, 1023]));
        for malformed in ["", "a", "1,,2", "-1", "3-", "4-2", "0-4:0", "1 2", "1.5"] {
            assert!(read(malformed).unwrap_err().contains("is no CPU number"), "{malformed}");
        }
        assert_eq!(read("0-99999999999"), Err("there is no CPU 1024".into()));
    }
}
