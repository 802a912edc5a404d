//! Keeping things alive for as long as a CUDA graph can run.

use super::api::{CAPTURE_ACTIVE, cu};
use super::context::{ContextKey, Handle};
use super::releaser::releaser;
use crate::error::Result;
use crate::framework::{Owner, unsupported};
use crate::sys::foreign::call_driver;
use crate::sys::process::Entrusted;
use cuda_driver_sys::CUstream;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
const CU_GRAPH_USER_OBJECT_MOVE: c_uint = 1;

/// Passes its owner to the releaser, so it can be dropped on any thread and under any sleeping lock.
struct Kept(ContextKey, Option<Owner>);

impl Drop for Kept {
    fn drop(&mut self) {
        if let Some(owner) = self.1.take() {
            releaser().release_graph_owner(self.0, owner);
        }
    }
}

unsafe extern "C" fn destroy(kept: *mut c_void) {
    // SAFETY: this is the box that `keep` made, and a user object is destroyed once.
    unsafe { Entrusted::<Kept>::give_back(kept.cast()) }
}

/// Ties `owner` to the graph that `stream` captures. No failure here harms the capture.
///
/// # Safety
/// The stream is alive, and of that context.
pub unsafe fn keep(handle: Handle, stream: CUstream, owner: Owner) -> Result {
    releaser().start_thread()?;
    let (api, kept) = (handle.api, Kept(handle.key(), Some(owner)));
    let Some(table) = &api.user_objects else { return unsupported("user objects before CUDA 11.3") };
    let _current = handle.enter()?;
    let (mut status, mut graph, mut object) = (0, null_mut(), null_mut());
    // SAFETY: the caller vouches for the stream, and the results that are not wanted may be null.
    unsafe {
        cu!(
            api,
            table.cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                null_mut(),
                &mut graph,
                null_mut(),
                null_mut()
            )
        )
    }?;
    ensure!(
        status == CAPTURE_ACTIVE,
        Device,
        "the graph capture on stream {stream:p} is invalid, or has ended"
    );

    let kept = Box::into_raw(Entrusted::new(kept)).cast();
    // SAFETY: the box passes to the object, and the object's one reference to the graph. Where a step
    // fails, what it would have taken is released here.
    unsafe {
        cu!(api, table.cuUserObjectCreate(&mut object, kept, destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))
            .inspect_err(|_| destroy(kept))?;
        cu!(api, table.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE))
            .inspect_err(|_| _ = call_driver(|| (table.cuUserObjectRelease)(object, 1)))
    }
}
