//! What a `co_backend` owns.
#![allow(unsafe_code)]

mod report;
mod selection;

pub use report::report;
pub use selection::{Selection, list_devices};

use crate::error::Result;
use crate::framework::{Device, Framework};
use crate::memory::{Engine, Policy};
use crate::sys::process::setting;
use crate::tensor::{MemoryNode, ShortageHook};
use crate::trace;
use once_cell::sync::OnceCell;
use std::sync::Arc;

/// A backend's place on one device, which starts on first use.
struct BackendDevice {
    node: OnceCell<Arc<MemoryNode>>,
    device: &'static Device,
    policy: Policy,
    hook: Arc<ShortageHook>,
    /// The caller's context, which outlives every handle that is made from it.
    borrowed: Option<usize>,
}

impl BackendDevice {
    fn node(&self) -> Result<&Arc<MemoryNode>> {
        self.node.get_or_try_init(|| {
            let context = self.borrowed.map_or_else(|| self.device.start(), Ok)?;
            // SAFETY: the device's own context stays for good, and the caller vouched for a borrowed one.
            let engine = unsafe { Engine::open(self.device, context) }?;
            engine.prepare_spare_queue()?;
            Ok(MemoryNode::new(engine, self.policy, self.hook.clone(), self.borrowed.is_some()))
        })
    }
}

impl Drop for BackendDevice {
    fn drop(&mut self) {
        self.hook.set(None);
        self.node.get().inspect(|node| node.orphan());
    }
}

fn pool_policy(limit: Option<usize>) -> Result<Policy> {
    match setting("COASTER_POOL").as_deref() {
        None | Some("on" | "1" | "yes" | "true") => Ok(Policy::Growing { limit }),
        Some("off" | "0" | "no" | "false") => Ok(Policy::Unpooled { limit }),
        Some(other) => Err(error!(InvalidArgument, "COASTER_POOL is {other:?}, and must be on or off")),
    }
}

pub struct Backend {
    /// Work goes here.
    first: Arc<BackendDevice>,
    others: Vec<Arc<BackendDevice>>,
}

impl Backend {
    fn on(devices: Vec<&'static Device>, limit: Option<usize>, borrowed: Option<usize>) -> Result<Self> {
        trace::start()?;
        crate::workers::read_variables()?;
        let policy = pool_policy(limit)?;
        let member =
            |device| BackendDevice { node: OnceCell::new(), device, policy, hook: Arc::default(), borrowed };
        let mut members = devices.into_iter().map(member).map(Arc::new);
        let first = members
            .next()
            .ok_or_else(|| error!(Unavailable, "the context has no device that the driver lists"))?;
        Ok(Self { first, others: members.collect() })
    }

    pub fn new(selection: &Selection, limit: Option<usize>) -> Result<Self> {
        Self::on(selection.resolve()?, limit, None)
    }

    /// # Safety
    /// `context` is `framework`'s, and outlives the backend and all that is made from it.
    pub unsafe fn from_raw(framework: Framework, context: usize) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Self::on(unsafe { framework.devices_of(context) }?, None, Some(context))
    }

    fn members(&self) -> impl Iterator<Item = &Arc<BackendDevice>> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn device(&self) -> &'static Device {
        self.first.device
    }

    pub fn devices(&self) -> impl Iterator<Item = &'static Device> {
        self.members().map(|member| member.device)
    }

    pub fn select(&self, index: usize) -> Result<Self> {
        let member = self.members().nth(index).cloned();
        let first = member.ok_or_else(|| {
            error!(OutOfRange, "index {index} is past the backend's {} devices", self.members().count())
        })?;
        Ok(Self { first, others: Vec::new() })
    }

    /// Starts the first device if need be.
    #[inline]
    pub fn node(&self) -> Result<&Arc<MemoryNode>> {
        self.first.node()
    }

    #[inline(always)]
    pub fn started_node(&self) -> Option<&Arc<MemoryNode>> {
        self.first.node.get()
    }

    /// Sets or removes the function that frees memory when one of its devices is full.
    pub fn on_shortage(&self, release: Option<impl Fn(usize) + Clone + Send + Sync + 'static>) {
        self.members()
            .for_each(|member| member.hook.set(release.clone().map(|release| Box::new(release) as _)));
    }

    /// Runs `work` on every device that has started, and reports the first failure.
    pub fn for_each_node(&self, work: impl Fn(&Arc<MemoryNode>) -> Result) -> Result {
        self.members().filter_map(|member| member.node.get()).map(work).fold(Ok(()), Result::and)
    }
}
