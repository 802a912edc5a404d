//! Programs and kernels.

use super::arguments::{Out, c_text, check_reserved, list, reference, utf8};
use super::constants::*;
use super::guard;
use super::handles::*;
use crate::error::Result;
use crate::kernel::{Argument, Kernel, Program};
use crate::registry::Handle;
use crate::shard::Shard;
use smallvec::SmallVec;
use std::ffi::{c_char, c_void};

/// A kernel for the native backend. It runs the items `begin[axis] <= i < end[axis]` of three axes,
/// on several threads at once. `args[k]` points at argument k's bytes or value.
pub type co_native_fn =
    Option<unsafe extern "C" fn(begin: *const usize, end: *const usize, args: *const *mut c_void)>;

/// Set one of `mem`, `tensor`, or `value` with `size`. Any view or slice may be passed; a tensor's
/// loan ends when `co_launch` returns.
///
/// `size` alone is local memory: a `local` parameter in OpenCL, dynamic shared memory (and no
/// parameter) in CUDA, and each thread's scratch for a C function.
#[repr(C)]
pub struct co_arg {
    pub mem: co_mem,
    pub tensor: co_tensor,
    pub value: *const c_void,
    pub size: usize,
    /// What the kernel does with `mem` or `tensor`.
    pub access: co_access,
    pub reserved: u32,
}

#[repr(C)]
pub struct co_grid {
    /// Exactly this many items (threads, not blocks) run; none if `global[0]` is 0. The other axes
    /// may be 0 for unused.
    pub global: [usize; 3],
    /// 0 to have it chosen, or a divisor of `global`; so round awkward sizes up yourself.
    pub local: [usize; 3],
    pub reserved: [u64; 4],
}

impl co_arg {
    /// `held` lets one shard serve a run of lookups.
    #[inline(always)]
    fn resolve(&self, held: &mut Option<Shard>) -> Result<Argument<'_>> {
        ensure!(self.reserved == 0, InvalidArgument, "reserved is {}, not zero", self.reserved);
        let access = ACCESSES.decode(self.access)?;
        match (self.mem.id, self.tensor.id, self.value.is_null(), self.size) {
            (1.., 0, true, 0) => {
                *held = None;
                Ok(Argument::Memory(self.mem.operand()?, access))
            }
            (0, 1.., true, 0) => Ok(Argument::Tensor(
                TENSORS.get_under(Handle(self.tensor.id), held.get_or_insert_with(Shard::mine))?,
                access,
            )),
            (0, 0, false, 1..) => Ok(Argument::Value(list(self.value.cast(), self.size, "value")?)),
            (0, 0, true, 1..) => Ok(Argument::Local(self.size)),
            (mem, tensor, _, size) => Err(error!(
                InvalidArgument,
                "set one of mem, tensor, value with size, or size; \
                 not mem {mem:#x}, tensor {tensor:#x}, value {:p}, size {size}",
                self.value
            )),
        }
    }
}

impl co_kernel {
    fn register(kernel: Kernel) -> Result<Self> {
        KERNELS.insert(kernel).map(|handle| Self { id: handle.0 })
    }
}

/// Builds `size` bytes of code for the backend's device. `options`, which may be null, go to the
/// compiler. A compile error is `CO_ERR_BUILD`, with the log as its message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_program_new(
    backend: co_backend,
    language: co_language,
    code: *const c_void,
    size: usize,
    options: *const c_char,
    out: *mut co_program,
) -> co_status {
    guard(|| {
        let (node, language, out) = (backend.node()?, LANGUAGES.decode(language)?, Out::new(out, "out")?);
        let (code, options) =
            (list(code.cast(), size, "code")?, utf8(options, "options")?.unwrap_or_default());
        out.set(co_program { id: PROGRAMS.insert(Program::build(node, language, code, options)?)?.0 })
    })
}

/// Its kernels stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn co_program_free(program: co_program) -> co_status {
    guard(|| free(program.id, |handle| PROGRAMS.remove(handle).map(drop)))
}

/// Finds a kernel by name. In CUDA C, declare it `extern "C"`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_kernel_new(
    program: co_program,
    name: *const c_char,
    out: *mut co_kernel,
) -> co_status {
    guard(|| {
        let (program, out) = (PROGRAMS.get(Handle(program.id))?, Out::new(out, "out")?);
        let name = c_text(name).ok_or_else(|| error!(InvalidArgument, "name is null"))?;
        out.set(co_kernel::register(program.kernel(name)?)?)
    })
}

/// Makes a kernel of a C function, for a native backend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_kernel_from_function(
    backend: co_backend,
    function: co_native_fn,
    out: *mut co_kernel,
) -> co_status {
    guard(|| {
        let (node, out) = (backend.node()?, Out::new(out, "out")?);
        let function = function.ok_or_else(|| error!(InvalidArgument, "function is null"))?;
        out.set(co_kernel::register(Kernel::from_function(node, function)?)?)
    })
}

/// Launches that are queued run on.
#[unsafe(no_mangle)]
pub extern "C" fn co_kernel_free(kernel: co_kernel) -> co_status {
    guard(|| free(kernel.id, |handle| KERNELS.remove(handle).map(drop)))
}

/// Runs a kernel with up to `CO_MAX_ARGS` arguments. Their access modes order it among other work,
/// and bring tensors to its backend. A tensor whose type the kernel's parameter would misread is
/// `CO_ERR_INVALID_ARGUMENT`; a loan of it is plain memory, and is not checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_launch(
    kernel: co_kernel,
    grid: *const co_grid,
    args: *const co_arg,
    count: usize,
    stream: co_stream,
) -> co_status {
    // SAFETY: the caller's promise is the same.
    unsafe { co_launch_typed(kernel, grid, args, std::ptr::null(), count, stream) }
}

/// Like `co_launch`, and checks values and memory as it does tensors. `dtypes` is null, or has the
/// element type of each argument, with 0 to state none. One stated for a tensor replaces its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn co_launch_typed(
    kernel: co_kernel,
    grid: *const co_grid,
    args: *const co_arg,
    dtypes: *const co_dtype,
    count: usize,
    stream: co_stream,
) -> co_status {
    guard(|| {
        let (grid, most) = (reference(grid, "grid")?, co_limit::CO_MAX_ARGS as usize);
        check_reserved(&grid.reserved, "grid")?;
        ensure!(count <= most, InvalidArgument, "{count} arguments is more than {most}");
        let mut stated = SmallVec::<_, 8>::new();
        for &code in list(dtypes, if dtypes.is_null() { 0 } else { count }, "dtypes")? {
            stated.push(if code == 0 { None } else { Some(DTYPES.decode(code)?) });
        }
        let (found, queue, mut resolved);
        resolved = SmallVec::<_, 8>::new();
        // Declared last, so that it is released before anything that was looked up is dropped.
        let shard = Shard::mine();
        found = KERNELS.get_under(Handle(kernel.id), &shard)?;
        queue = (stream.id != 0).then(|| STREAMS.get_under(Handle(stream.id), &shard)).transpose()?;
        let mut held = Some(shard);
        for (index, arg) in list(args, count, "args")?.iter().enumerate() {
            resolved.push(
                arg.resolve(&mut held).map_err(|error| error.during(format_args!("argument {index}")))?,
            );
        }
        drop(held);
        // SAFETY: the caller vouches for its kernel.
        unsafe {
            found.launch(grid.global, grid.local, &resolved, &stated, queue.as_ref().map(|held| &held.stream))
        }
    })
}
