//! A Rust program that links libcoaster.a, and so shares the standard library's panic hook with it.
use std::ffi::c_void;
use std::ptr::null;

type Kernel = extern "C" fn(*const usize, *const usize, *const *mut c_void);

extern "C" {
    fn co_backend_new(config: *const c_void, backend: *mut u64) -> i32;
    fn co_kernel_from_function(backend: u64, function: Kernel, kernel: *mut u64) -> i32;
    fn co_launch(kernel: u64, grid: *const [usize; 10], args: *const c_void, count: usize, stream: u64) -> i32;
}

extern "C" fn kernel(_begin: *const usize, _end: *const usize, _args: *const *mut c_void) {
    let _ = std::panic::catch_unwind(|| panic!("from the kernel"));
}

fn main() {
    let _ = std::panic::catch_unwind(|| panic!("before any call"));
    let (mut backend, mut handle) = (0, 0);
    // SAFETY: the arguments are what coaster.h asks for; the grid has one item, and zeros for the rest.
    unsafe {
        assert_eq!(co_backend_new(null(), &mut backend), 0);
        assert_eq!(co_kernel_from_function(backend, kernel, &mut handle), 0);
        assert_eq!(co_launch(handle, &[1, 0, 0, 0, 0, 0, 0, 0, 0, 0], null(), 0, 0), 0);
    }
    let _ = std::panic::catch_unwind(|| panic!("after the calls"));
    std::panic::set_hook(Box::new(|_| eprintln!("from its own hook")));
    panic!();
}
