//! Requests that we would read otherwise than their user means them.

use anyhow::{Result, bail};

use super::Resolved;
use crate::logging::TO_USER;
use crate::oci::engine::{self, restarts};
use crate::request::{COUNT, Container};
use crate::share::lease::ledger::Phase;
use crate::text::{self, plural};

impl Resolved {
    /// Refuses a new container for it. One that exists cannot be corrected, and starts as it did.
    pub(super) fn check_spelling(&self, container: &Container) -> Result<()> {
        let mut doubts = self.start.request.selection.ambiguities.clone();
        doubts.extend(self.two_counts(container));
        doubts.extend(self.filter_that_hides_all(container));
        if let Some(first) = doubts.first()
            && restarts::is_new(container)
        {
            bail!("{first}");
        }
        for doubt in doubts {
            log::warn!(target: TO_USER, "a new container would be refused: {doubt}");
        }
        Ok(())
    }

    fn two_counts(&self, container: &Container) -> Option<String> {
        let own = self.start.request.selection.count?;
        let engines = engine::gpu_number(container, self.host.vendor.name())?;
        (own != engines).then(|| {
            format!(
                "`--gpus {engines}` disagrees with {COUNT}={own}, which may be from the image, as \
                 after `docker commit`; add `-e {COUNT}={engines}`"
            )
        })
    }

    /// A container numbers its GPUs from 0, whichever of the host's they are.
    fn filter_that_hides_all(&self, container: &Container) -> Option<String> {
        let of_run = self.run.as_ref().map(|run| run.devices().len());
        let count = self.selection.count.or(of_run).or(self.selection.number())?;
        if self.renamed_list().is_some() {
            let is_by_hook = matches!(self.start.caller.phase, Some(Phase::Held { .. }));
            let doubt = "CUDA_VISIBLE_DEVICES has the host's numbers for this container's GPUs, which it \
                         counts from 0; drop that variable, or use rungpu as the runtime";
            return is_by_hook.then(|| doubt.into());
        }
        self.host.vendor.names().filter_variables.iter().find_map(|variable| {
            let value = container.env.filled(variable)?;
            let first: usize = text::number(text::items(value).first()?)?;
            (first >= count).then(|| {
                format!(
                    "this container gets {count} GPU{}, numbered from 0, so with {variable}={first} \
                     its programs would find none; drop that variable, and to get that very GPU \
                     give `--gpus device={first}`",
                    plural(count)
                )
            })
        })
    }
}
