//! What a `co_backend` owns, and what a `co_mem` holds.
#![allow(unsafe_code)]

mod mem;
mod report;
mod selection;

pub use mem::Mem;
pub use report::{Listed, report};
pub use selection::{Selection, list_devices};

use crate::error::Result;
use crate::framework::{Device, Framework};
use crate::memory::Engine;
use crate::tensor::Site;
use crate::trace;
use once_cell::sync::OnceCell;
use std::sync::Arc;

/// A backend's place on one device, which starts on first use.
struct Seat {
    site: OnceCell<Arc<Site>>,
    device: &'static Device,
    limit: Option<usize>,
    /// The caller's context, which outlives every handle that is made from it.
    borrowed: Option<usize>,
}

impl Seat {
    fn site(&self) -> Result<&Arc<Site>> {
        self.site.get_or_try_init(|| {
            let context = self.borrowed.map_or_else(|| self.device.start(), Ok)?;
            // SAFETY: the device's own context stays for good, and the caller vouched for a borrowed one.
            Ok(Site::new(unsafe { Engine::open(self.device, context) }?, self.limit))
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.site.get().inspect(|site| site.close(self.borrowed.is_some()));
    }
}

pub struct Backend {
    /// Work goes here.
    first: Arc<Seat>,
    others: Vec<Arc<Seat>>,
}

impl Backend {
    fn on(devices: Vec<&'static Device>, limit: Option<usize>, borrowed: Option<usize>) -> Result<Self> {
        trace::start()?;
        let mut seats = devices
            .into_iter()
            .map(|device| Arc::new(Seat { site: OnceCell::new(), device, limit, borrowed }));
        let first = seats
            .next()
            .ok_or_else(|| error!(Unavailable, "the context has no device that the driver lists"))?;
        Ok(Self { first, others: seats.collect() })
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

    fn seats(&self) -> impl Iterator<Item = &Arc<Seat>> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn device(&self) -> &'static Device {
        self.first.device
    }

    pub fn devices(&self) -> impl Iterator<Item = &'static Device> {
        self.seats().map(|seat| seat.device)
    }

    pub fn select(&self, index: usize) -> Result<Self> {
        let seat = self.seats().nth(index).cloned();
        let first = seat.ok_or_else(|| {
            error!(OutOfRange, "index {index} is past the backend's {} devices", self.seats().count())
        })?;
        Ok(Self { first, others: Vec::new() })
    }

    /// Starts the first device if need be.
    #[inline]
    pub fn site(&self) -> Result<&Arc<Site>> {
        self.first.site()
    }

    #[inline(always)]
    pub fn started_site(&self) -> Option<&Arc<Site>> {
        self.first.site.get()
    }

    /// Runs `work` on every device that has started, and reports the first failure.
    pub fn for_each_site(&self, work: impl Fn(&Arc<Site>) -> Result) -> Result {
        self.seats().filter_map(|seat| seat.site.get()).map(work).fold(Ok(()), Result::and)
    }
}
