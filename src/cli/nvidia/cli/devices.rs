//! The flags of `nvidia-container-cli` that name devices. Whoever runs that command is trusted, so
//! the policy for variables does not apply to them.

use anyhow::Result;
use rungpu_runtime::makes::nvidia::request::{check_mig_right, parse_imex_channels};
use rungpu_runtime::request::{DeviceList, Environment, Feature, Request, Selection};
use rungpu_runtime::text;

#[derive(clap::Args)]
pub struct Devices {
    #[arg(short, long, value_name = "IDS")]
    device: Vec<String>,
    #[arg(long, value_name = "IDS")]
    imex_channel: Vec<String>,
    #[arg(long, value_name = "all")]
    mig_config: Option<String>,
    #[arg(long, value_name = "all")]
    mig_monitor: Option<String>,
}

impl Devices {
    pub fn has_list(&self) -> bool {
        !self.device.is_empty()
    }

    /// Our own variables have no flags, so they are read from `env`.
    pub fn selection(&self, env: &Environment) -> Result<Selection> {
        // gVisor passes an empty `--device=` for no GPU.
        let is_empty = self.device.concat().is_empty();
        let list = if is_empty { "none".into() } else { self.device.join(",") };
        Selection::read(DeviceList::typed("--device", &list)?, "--device", env)
    }

    /// The request, with the IMEX channels and the rights over MIG.
    pub fn added_to(&self, mut request: Request) -> Result<Request> {
        let mut features = Vec::new();
        for (flag, value, feature) in [
            ("--mig-config", &self.mig_config, Feature::MigConfig),
            ("--mig-monitor", &self.mig_monitor, Feature::MigMonitor),
        ] {
            if let Some(value) = value.as_deref().map(str::trim).filter(|value| !value.is_empty()) {
                check_mig_right(flag, value, &request.selection.devices)?;
                features.push(feature);
            }
        }
        let channels = self.imex_channel.join(",");
        request.nvidia.imex_channels =
            parse_imex_channels("--imex-channel", &text::items(&channels))?;
        request.nvidia.features = features;
        Ok(request)
    }
}
