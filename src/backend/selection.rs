//! Which devices a new backend gets.

use crate::error::{Result, Status};
use crate::framework::{Device, DeviceType, Framework};
use crate::sys::process;

/// The devices of one framework, or of all that are available.
pub fn list_devices(framework: Option<Framework>) -> Result<Vec<&'static Device>> {
    match framework {
        Some(framework) => Ok(framework.devices()?.iter().collect()),
        None => Ok(Framework::ALL
            .into_iter()
            .flat_map(|framework| framework.devices().unwrap_or_default())
            .collect()),
    }
}

#[derive(Default)]
pub struct Selection<'a> {
    pub framework: Option<Framework>,
    pub kind: Option<DeviceType>,
    pub platforms: &'a [u32],
    pub devices: Vec<&'static Device>,
}

fn framework_from_environment() -> Result<Option<Framework>> {
    let Some(name) = process::setting("COASTER_FRAMEWORK").filter(|name| name != "auto") else {
        return Ok(None);
    };
    let framework = Framework::ALL.into_iter().find(|framework| framework.name() == name);
    framework.map(Some).ok_or_else(|| {
        let given = crate::sys::environment::path("COASTER_FRAMEWORK").unwrap_or_default();
        error!(InvalidArgument, "COASTER_FRAMEWORK is {given:?}, not native, opencl, cuda or auto")
    })
}

impl Selection<'_> {
    pub fn resolve(&self) -> Result<Vec<&'static Device>> {
        if !self.devices.is_empty() {
            return self.named_devices();
        }
        if let Some(framework) =
            self.framework.map_or_else(framework_from_environment, |framework| Ok(Some(framework)))?
        {
            return self.matching(framework);
        }
        // Only OpenCL has platforms to choose from.
        if !self.platforms.is_empty() {
            return self.matching(Framework::OpenCl);
        }
        let may_be_gpu = self.kind.is_none_or(|kind| kind == DeviceType::Gpu);
        let gpus = Selection { kind: Some(DeviceType::Gpu), ..Self::default() };
        let attempts = [
            (&gpus, Framework::Cuda),
            (&gpus, Framework::OpenCl),
            (self, Framework::Native),
            (self, Framework::OpenCl),
        ];
        let mut reasons = Vec::new();
        for (selection, framework) in attempts.into_iter().skip(if may_be_gpu { 0 } else { 2 }) {
            match selection.matching(framework) {
                Err(error) if matches!(error.status(), Status::Unavailable | Status::Forked) => {
                    reasons.push(error.to_string())
                }
                result => return result,
            }
        }
        Err(error!(Unavailable, "{}", reasons[..2].join("; ")))
    }

    fn named_devices(&self) -> Result<Vec<&'static Device>> {
        let (count, first) = (self.devices.len(), self.devices[0]);
        if let Some(kind) = self.kind {
            return Err(error!(
                ConflictingConfig,
                "devices ({count} of them) and device_type ({kind:?}) are both set"
            ));
        }
        ensure!(
            self.platforms.is_empty(),
            ConflictingConfig,
            "devices ({count} of them) and platforms ({:?}) are both set",
            self.platforms
        );
        let framework = self.framework.unwrap_or(first.framework);
        let mut devices: Vec<&Device> = Vec::new();
        for device in &self.devices {
            ensure!(
                device.framework == framework,
                ConflictingConfig,
                "{device} is not of framework {}",
                framework.name()
            );
            ensure!(
                device.platform == first.platform,
                ConflictingConfig,
                "{first} and {device} are of two platforms"
            );
            if !devices.iter().any(|other| std::ptr::eq(*other, *device)) {
                devices.push(device);
            }
        }
        Ok(devices)
    }

    /// The matches on the first platform that has a matching GPU, else on the first that has any.
    fn matching(&self, framework: Framework) -> Result<Vec<&'static Device>> {
        let rank = |device: &Device| match self.platforms {
            [] => Some(device.platform as usize),
            platforms => platforms.iter().position(|platform| *platform == device.platform),
        };
        let is_match =
            |device: &&Device| self.kind.is_none_or(|kind| kind == device.kind) && rank(device).is_some();
        let matches = framework.devices()?.iter().filter(is_match);
        let Some(best) = matches.clone().min_by_key(|device| (device.kind != DeviceType::Gpu, rank(device)))
        else {
            let kind = self
                .kind
                .map_or(String::new(), |kind| format!(" of type {}", format!("{kind:?}").to_uppercase()));
            let place = if self.platforms.is_empty() {
                String::new()
            } else {
                format!(" on platforms {:?}", self.platforms)
            };
            return Err(error!(Unavailable, "{} has no device{kind}{place}", framework.name()));
        };
        Ok(matches.filter(|device| device.platform == best.platform).collect())
    }
}
