//! What happens when the process exits, after the program's own exit handlers.

use super::handles::*;
use crate::error::catch_panic;
use crate::mem;
use crate::registry::{Handle, kind_name};
use crate::sys::process;
use crate::trace;
use std::io::Write;

pub extern "C" fn on_exit() {
    let _ = catch_panic(|| {
        trace::finish();
        if process::switch("COASTER_LEAKS") == Some(true) {
            list_leaks();
        }
        Ok(())
    });
}

fn labelled(description: String, label: Option<Box<str>>) -> String {
    label.map_or_else(|| description.clone(), |label| format!("{description}, labelled {label:?}"))
}

fn describe_memory(handle: Handle) -> Option<String> {
    let mem::Description { size, device, .. } = mem::describe(handle).ok()?;
    Some(labelled(format!(": {size} bytes on {device}"), mem::operand(handle).ok()?.label()))
}

fn list_leaks() {
    let mut out = std::io::BufWriter::new(std::io::stderr().lock());
    let mut list = |handles: &mut dyn Iterator<Item = Handle>,
                    describe: &dyn Fn(Handle) -> Option<String>| {
        for handle in handles {
            let (kind, details) =
                (kind_name(handle.kind()).unwrap_or_default(), describe(handle).unwrap_or_default());
            // There is nowhere left to report a failure to write.
            let _ = writeln!(out, "coaster: leaked {kind} {handle}{details}");
        }
    };
    list(&mut BACKENDS.handles(), &|handle| Some(format!(" on {}", BACKENDS.find(handle)?.device())));
    list(&mut mem::handles(), &describe_memory);
    list(&mut TENSORS.handles(), &|handle| {
        let tensor = TENSORS.find(handle)?;
        Some(labelled(format!(": {} bytes, shape {:?}", tensor.range.len(), tensor.shape), tensor.label()))
    });
    list(
        &mut STREAMS.handles().chain(EVENTS.handles()).chain(PROGRAMS.handles()).chain(KERNELS.handles()),
        &|_| None,
    );
}
