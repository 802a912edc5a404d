//! Device memory that another driver can open by a file descriptor.

use super::api::cu;
use super::context::Handle;
use crate::error::Result;
use crate::framework::{Buffer, Place, unsupported};
use crate::sys::foreign::call_driver;
use cuda_driver_sys::*;
use std::os::fd::{FromRawFd, OwnedFd};

pub fn export_buffer(handle: Handle, size: usize) -> Result<(Buffer, OwnedFd)> {
    let api = handle.api;
    let Some(table) = &api.virtual_memory else { return unsupported("virtual memory functions") };
    let location =
        CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: handle.device.raw as i32 };
    let descriptor_type = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let properties = CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: descriptor_type,
        location,
        win32HandleMetaData: std::ptr::null_mut(),
        reserved: 0,
    };
    let access = CUmemAccessDesc { location, flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let (mut granularity, mut memory, mut pointer, mut descriptor) = (0, 0, 0, -1);
    let _current = handle.enter()?;
    // SAFETY: each call writes one variable. Each owner undoes the step before it, and they drop in
    // reverse order, both on an early return and in the tuple.
    unsafe {
        cu!(api, table.cuMemGetAllocationGranularity(&mut granularity, &properties, minimum))?;
        ensure!(
            size.is_multiple_of(granularity),
            Unsupported,
            "{size} bytes is no multiple of {granularity}"
        );
        cu!(api, table.cuMemCreate(&mut memory, size, &properties, 0))?;
        let created = handle.owner(move |_| _ = call_driver(|| (table.cuMemRelease)(memory)));
        cu!(api, table.cuMemAddressReserve(&mut pointer, size, 0, 0, 0))?;
        let reserved = handle.owner(move |_| _ = call_driver(|| (table.cuMemAddressFree)(pointer, size)));
        cu!(api, table.cuMemMap(pointer, size, 0, memory, 0))?;
        let mapped = handle.owner(move |_| _ = call_driver(|| (table.cuMemUnmap)(pointer, size)));
        cu!(api, table.cuMemSetAccess(pointer, size, &access, 1))?;
        cu!(
            api,
            table.cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory, descriptor_type, 0)
        )?;
        let buffer =
            Buffer { place: Place::device(pointer as usize), _owner: Box::new((mapped, reserved, created)) };
        Ok((buffer, OwnedFd::from_raw_fd(descriptor)))
    }
}
