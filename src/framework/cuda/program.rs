//! CUDA modules and their kernels.

use super::api::{Code, INVALID_VALUE, cu};
use super::context::Handle;
use super::nvrtc::Compiler;
use super::ptx::{self, Entries, Entry};
use super::queue::CudaQueue;
use super::{cpp_types, image};
use crate::error::Result;
use crate::framework::program::clean_source;
use crate::framework::{
    Arg, DeclaredType, Function, Grid, Language, Limits, Owner, Parameter, ParameterKind, Program, Queue,
    Signature, concrete,
};
use crate::sys::foreign::{call_compiler, call_driver};
use crate::sys::library::text;
use cuda_driver_sys::{CUdevice_attribute::*, CUfunction_attribute::*, CUresult::*, *};
use smallvec::SmallVec;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

/// Codes that blame the code that was loaded, not the device.
const BAD_CODE: [CUresult; 6] = [
    CUDA_ERROR_INVALID_IMAGE,
    CUDA_ERROR_INVALID_PTX,
    CUDA_ERROR_INVALID_SOURCE,
    CUDA_ERROR_NO_BINARY_FOR_GPU,
    CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND,
    CUDA_ERROR_NOT_FOUND,
];
const UNSUPPORTED_PTX_VERSION: Code = 222;

pub fn build(handle: Handle, language: Language, code: &[u8], options: &str) -> Result<Arc<dyn Program>> {
    let (module, entries) = match language {
        Language::OpenClC => return Err(error!(WrongBackend, "{} cannot build OpenCL C", handle.device)),
        Language::CudaBinary if image::is_binary(code) => (load(handle, code)?, Entries::new()),
        Language::CudaBinary => (load(handle, code)?, ptx::entries(&text(code))),
        Language::CudaC => {
            let major = handle.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = handle.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let (source, compiler) = (clean_source(code)?, Compiler::new(options, major * 10 + minor)?);
            let compiled = compiler.compile(&source)?;
            let mut entries = ptx::entries(&text(&compiled.ptx));
            cpp_types::ask_compiler(&compiler, &source, &mut entries);
            (load(handle, compiled.image())?, entries)
        }
    };
    Ok(Arc::new(CudaProgram { module, entries }))
}

fn load(handle: Handle, code: &[u8]) -> Result<Module> {
    // SAFETY: a binary is as long as its header says, and text is terminated.
    unsafe {
        if image::is_binary(code) {
            Module::load(handle, image::aligned_copy(code)?.as_ptr().cast())
        } else {
            let ptx =
                clean_source(code).map_err(|why| error!(Build, "not PTX, a cubin or a fatbin: {why}"))?;
            Module::load(handle, ptx.as_ptr().cast())
        }
    }
}

pub struct Shape {
    pub blocks: [usize; 3],
    pub threads: [usize; 3],
    pub shared_bytes: usize,
}

pub struct Module {
    pub handle: Handle,
    raw: usize,
    _owner: Owner,
}

impl Module {
    /// # Safety
    /// `image` is terminated text, or a whole binary.
    pub unsafe fn load(handle: Handle, image: *const u8) -> Result<Self> {
        let (mut module, mut log) = (null_mut(), vec![0u8; 16 << 10]);
        let mut names =
            [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), log.len() as *mut c_void];
        let _current = handle.enter()?;
        // SAFETY: the caller vouches for the image, and the log has the size that the options state.
        let code = unsafe {
            call_compiler(|| {
                (handle.api.cuModuleLoadDataEx)(
                    &mut module,
                    image.cast(),
                    2,
                    names.as_mut_ptr(),
                    values.as_mut_ptr(),
                )
            })
        };
        let is_bad_code = code == UNSUPPORTED_PTX_VERSION || BAD_CODE.iter().any(|bad| *bad as Code == code);
        let loaded = handle.api.check(code, "cuModuleLoadDataEx");
        loaded.map_err(|why| if is_bad_code { error!(Build, "{why}:\n{}", text(&log)) } else { why })?;
        let raw = module as usize;
        let _owner = handle.owner_released_later(move |api| {
            // SAFETY: unloads that module, once.
            _ = unsafe { call_driver(|| (api.cuModuleUnload)(raw as CUmodule)) }
        });
        Ok(Self { handle, raw, _owner })
    }

    pub fn entry(&self, name: &CStr) -> Result<usize> {
        let (api, mut function) = (self.handle.api, null_mut());
        let _current = self.handle.enter()?;
        // SAFETY: the module is alive, and the driver writes one handle.
        let code = unsafe {
            call_driver(|| (api.cuModuleGetFunction)(&mut function, self.raw as CUmodule, name.as_ptr()))
        };
        ensure!(
            code != CUDA_ERROR_NOT_FOUND as Code && !name.is_empty(),
            InvalidArgument,
            "the program has no kernel named {name:?} (a kernel in CUDA C must be extern \"C\")"
        );
        api.check(code, "cuModuleGetFunction").map(|()| function as usize)
    }

    /// # Safety
    /// `entry` is this module's, and may run with these parameters. The context is current.
    #[inline]
    pub unsafe fn launch(
        &self,
        entry: usize,
        stream: CUstream,
        shape: &Shape,
        parameters: &[*const c_void],
    ) -> Result {
        let ([x, y, z], [width, height, depth]) =
            (shape.blocks.map(|n| n as u32), shape.threads.map(|n| n as u32));
        let (entry, shared, parameters) =
            (entry as CUfunction, shape.shared_bytes as u32, parameters.as_ptr() as _);
        // SAFETY: the caller vouches for the kernel; the driver only reads the parameters.
        unsafe {
            cu!(
                self.handle.api,
                cuLaunchKernel(entry, x, y, z, width, height, depth, shared, stream, parameters, null_mut())
            )
        }
    }

    fn parameter_sizes(&self, entry: CUfunction) -> Result<Option<Vec<usize>>> {
        let Some(info) = &self.handle.api.parameter_info else { return Ok(None) };
        let (mut sizes, mut offset, mut size) = (Vec::new(), 0, 0);
        loop {
            // SAFETY: the function is alive, and the driver writes two sizes.
            match unsafe {
                call_driver(|| (info.cuFuncGetParamInfo)(entry, sizes.len(), &mut offset, &mut size))
            } {
                INVALID_VALUE => return Ok(Some(sizes)),
                code => self.handle.api.check(code, "cuFuncGetParamInfo")?,
            }
            sizes.push(size);
        }
    }

    /// Also lets the kernel use all the shared memory that the device has.
    fn limits(&self, entry: CUfunction) -> Result<Limits> {
        let (handle, api) = (self.handle, self.handle.api);
        let property = |name| {
            let mut value = 0;
            // SAFETY: the function is alive, and the driver writes one integer.
            unsafe { cu!(api, cuFuncGetAttribute(&mut value, name, entry)) }.map(|()| value as usize)
        };
        let axes = |[x, y, z]: [CUdevice_attribute; 3]| {
            Ok([handle.attribute(x)?, handle.attribute(y)?, handle.attribute(z)?])
        };
        let usual = handle.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?;
        let most = handle.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?.max(usual);
        let local_bytes = most.saturating_sub(property(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?);
        if most > usual {
            // SAFETY: the function is alive.
            unsafe {
                cu!(
                    api,
                    cuFuncSetAttribute(
                        entry,
                        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                        local_bytes as i32
                    )
                )
            }?;
        }
        Ok(Limits {
            group_items: property(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            group_extent: axes([
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
            ])?,
            groups: axes([
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
            ])?,
            local_bytes,
            required_group: None,
        })
    }
}

struct CudaProgram {
    module: Module,
    /// What the driver does not tell of the kernels. Empty for a cubin or a fatbin.
    entries: Entries,
}

impl Program for CudaProgram {
    fn function(self: Arc<Self>, name: &CStr) -> Result<Arc<dyn Function>> {
        let (module, entry) = (&self.module, self.module.entry(name)?);
        let name = name.to_string_lossy();
        let Entry { types, required_group } = self.entries.get(&*name).cloned().unwrap_or_default();
        let types = cpp_types::of_mangled_kernel(&name).unwrap_or(types);
        let _current = module.handle.enter()?;
        let parameters = module.parameter_sizes(entry as CUfunction)?.map(|sizes| parameters(&sizes, types));
        let limits = Limits { required_group, ..module.limits(entry as CUfunction)? };
        let signature = Signature { parameters, local_is_parameter: false, chooses_group: false, limits };
        Ok(Arc::new(CudaFunction { program: self.clone(), entry, signature }))
    }
}

fn parameters(sizes: &[usize], types: Vec<DeclaredType>) -> Vec<Parameter> {
    // Where the counts differ, as for a name that only looks mangled, no type can be placed.
    let mut types = if types.len() == sizes.len() { types } else { Vec::new() }.into_iter();
    sizes.iter().map(|size| Parameter { kind: ParameterKind::Sized(*size), declared: types.next() }).collect()
}

struct CudaFunction {
    program: Arc<CudaProgram>,
    entry: usize,
    signature: Signature,
}

impl Function for CudaFunction {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    unsafe fn launch(&self, queue: &dyn Queue, grid: &Grid, args: &[Arg]) -> Result {
        let threads = grid.local.expect("the signature asks for a group");
        let mut shape = Shape {
            blocks: [0, 1, 2].map(|axis| grid.global[axis] / threads[axis]),
            threads,
            shared_bytes: 0,
        };
        let mut parameters = SmallVec::<*const c_void, 16>::new();
        for arg in args {
            match arg {
                Arg::Memory(pointer) => parameters.push((&raw const *pointer).cast()),
                Arg::Value(bytes) => parameters.push(bytes.as_ptr().cast()),
                Arg::Local(size) => shape.shared_bytes += size,
            }
        }
        let module = &self.program.module;
        let queue = concrete::<CudaQueue>(queue);
        let _current = queue.enter()?;
        // SAFETY: the caller's promise is the same.
        unsafe { module.launch(self.entry, queue.stream(), &shape, &parameters) }
    }
}
