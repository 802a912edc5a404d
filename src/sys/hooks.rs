//! Code that runs when the library is loaded, and when the process exits.

use std::cell::Cell;
use std::sync::OnceLock;
use std::time::SystemTime;

/// Has the first function run at load, and the second after the program's own exit handlers.
///
/// A static link takes only the modules that it needs, so this stands in one that every call needs.
macro_rules! at_load_and_exit {
    ($on_load:path, $on_exit:path) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static ON_LOAD: extern "C" fn() = $on_load;
        #[used]
        #[unsafe(link_section = ".fini_array")]
        static ON_EXIT: extern "C" fn() = $on_exit;
    };
}
pub(crate) use at_load_and_exit;

/// Sets this layer up. Runs once, at load.
pub fn prepare() {
    load_time();
    super::placement::remember_cpus_at_load();
    super::last_error::prepare();
    super::process::watch_forks();
    let own_file = super::library::file_name_at(prepare as fn() as usize).unwrap_or_default();
    crate::error::silence_own_panics(!own_file.starts_with("libcoaster"));
}

/// When this process, or the one that it was forked from, loaded the library.
pub fn load_time() -> SystemTime {
    static LOAD_TIME: OnceLock<SystemTime> = OnceLock::new();
    *LOAD_TIME.get_or_init(SystemTime::now)
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays callable.
    unsafe { libc::atexit(handler) };
}

/// Runs `handler` at exit ahead of every `atexit` handler, even those registered later, since the C
/// library destroys the exiting thread's locals first. Only the main thread can arrange it, once.
pub fn before_exit_handlers(handler: extern "C" fn()) {
    struct OnDrop(Cell<Option<extern "C" fn()>>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            if let Some(handler) = self.0.get() {
                handler();
            }
        }
    }
    thread_local!(static FIRST: OnDrop = const { OnDrop(Cell::new(None)) });
    if super::thread::is_main() {
        let _ = FIRST.try_with(|first| first.0.set(Some(handler)));
    }
}
