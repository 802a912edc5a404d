//! A backend's statistics and live allocations.

use super::Backend;
use crate::mem::{self, Listed};
use crate::memory::Stats;
use serde_json::json;
use std::sync::atomic::Ordering::Relaxed;

impl Backend {
    /// Of the first device, with the bytes that eviction has written back from it.
    pub fn stats(&self) -> (Stats, u64) {
        self.started_node()
            .map(|node| (node.pool.stats(), node.evicted_bytes.load(Relaxed)))
            .unwrap_or_default()
    }
}

/// As JSON.
pub fn report(backend: &Backend) -> String {
    let mut listed = Vec::new();
    if let Some(node) = backend.started_node() {
        listed = mem::list(&node.pool);
        for (size, label, is_adopted) in node.describe_replicas() {
            listed.push(Listed { size, kind: if is_adopted { "adopted" } else { "tensor" }, label });
        }
    }
    let entry = |entry: Listed| json!({ "size": entry.size, "kind": entry.kind, "label": entry.label });
    let (stats, evicted_bytes) = backend.stats();
    let mut report = json!({
        "device": backend.device().name,
        "framework": backend.device().framework.name(),
        "stats": {
            "live_count": stats.live_count,
            "live_bytes": stats.live_bytes,
            "peak_live_bytes": stats.peak_live_bytes,
            "reserved_bytes": stats.reserved_bytes,
            "driver_allocations": stats.driver_allocations,
            "bytes_in": stats.bytes_in,
            "bytes_out": stats.bytes_out,
            "evicted_bytes": evicted_bytes,
        },
    });
    report["allocations"] = listed.into_iter().map(entry).collect();
    report.to_string()
}
