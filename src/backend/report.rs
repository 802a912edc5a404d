//! A backend's statistics and live allocations, as JSON.

use super::Backend;
use crate::framework::Space;
use crate::memory::{Allocation, Stats};
use serde_json::json;
use std::sync::atomic::Ordering::Relaxed;

/// One live allocation.
pub struct Listed {
    pub size: usize,
    pub kind: &'static str,
    pub label: Option<Box<str>>,
}

impl Listed {
    pub fn unlabelled(size: usize, space: Space) -> Self {
        Self { size, kind: if space == Space::Pinned { "pinned" } else { "memory" }, label: None }
    }

    /// None while the allocation is locked.
    pub fn try_of(allocation: &Allocation) -> Option<Self> {
        let (plain, label) = (Self::unlabelled(allocation.size, allocation.space), allocation.try_label()?);
        Some(Self { kind: if allocation.is_adopted() { "adopted" } else { plain.kind }, label, ..plain })
    }
}

impl Backend {
    /// Of the first device, with the bytes that eviction has written back from it.
    pub fn stats(&self) -> (Stats, u64) {
        self.started_node()
            .map(|node| (node.pool.stats(), node.evicted_bytes.load(Relaxed)))
            .unwrap_or_default()
    }
}

/// `memory` is what handles hold on the backend; its tensors are found here.
pub fn report(backend: &Backend, memory: Vec<Listed>) -> String {
    let rooms = backend.started_node().map(|node| node.describe_rooms()).unwrap_or_default();
    let rooms = rooms.into_iter().map(|(size, label, is_home)| Listed {
        size,
        kind: if is_home { "adopted" } else { "tensor" },
        label,
    });
    let entry =
        |entry: Listed| json!({ "size": entry.size, "kind": entry.kind, "label": entry.label }).to_string();
    let allocations: Vec<_> = memory.into_iter().chain(rooms).map(entry).collect();
    let (stats, evicted_bytes) = backend.stats();
    let stats = json!({
        "live_count": stats.live_count,
        "live_bytes": stats.live_bytes,
        "peak_live_bytes": stats.peak_live_bytes,
        "reserved_bytes": stats.reserved_bytes,
        "driver_allocations": stats.driver_allocations,
        "bytes_in": stats.bytes_in,
        "bytes_out": stats.bytes_out,
        "evicted_bytes": evicted_bytes,
    });
    let (device, framework) = (json!(backend.device().name), json!(backend.device().framework.name()));
    format!(
        r#"{{"device":{device},"framework":{framework},"stats":{stats},"allocations":[{}]}}"#,
        allocations.join(",")
    )
}
