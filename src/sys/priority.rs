//! Threads' priorities. A new thread inherits its creator's, and without privileges can only lower it.

use super::thread::main_id;

/// One step below the lowest nice value.
const IDLE: i32 = 20;

fn policy(thread_id: i32) -> i32 {
    // SAFETY: the call only reads.
    unsafe { libc::sched_getscheduler(thread_id) & !libc::SCHED_RESET_ON_FORK }
}

fn nice_value(thread_id: i32) -> i32 {
    // SAFETY: the call only reads.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, thread_id as _) }
}

/// The more, the lower a thread's priority. The id 0 stands for this thread.
pub fn niceness(thread_id: i32) -> i32 {
    if policy(thread_id) == libc::SCHED_IDLE { IDLE } else { nice_value(thread_id) }
}

/// Gives this thread the main thread's policy, and at least its nice value, as far as the system allows.
pub(super) fn follow_main_thread() {
    let main = main_id();
    // SAFETY: the parameters are plain data, and only this thread is changed.
    unsafe {
        if nice_value(main) < nice_value(0) {
            libc::setpriority(libc::PRIO_PROCESS, 0, nice_value(main));
        }
        let mut parameters = std::mem::zeroed();
        if policy(main) != libc::SCHED_IDLE && libc::sched_getparam(main, &mut parameters) == 0 {
            libc::sched_setscheduler(0, policy(main), &parameters);
        }
    }
}
