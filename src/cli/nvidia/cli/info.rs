//! `nvidia-container-cli info`.

use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::Gpu;

const OF_DRIVER: &str = "NVRM version,CUDA version";
const OF_GPU: &str = "Device Index,Device Minor,Model,Brand,GPU UUID,Bus Location,Architecture";

pub fn render(host: &Host, csv: bool) -> String {
    let cuda = host.cuda.as_ref().map(ToString::to_string).unwrap_or_default();
    let (versions, gpus) = ([host.driver.to_string(), cuda], host.gpus.iter().map(values));
    if csv {
        let rows: String = gpus.map(|gpu| gpu.join(",") + "\n").collect();
        return format!("{OF_DRIVER}\n{}\n\n{OF_GPU}\n{rows}", versions.join(","));
    }
    gpus.fold(block(OF_DRIVER, &versions), |text, gpu| text + "\n" + &block(OF_GPU, &gpu))
}

fn values(gpu: &Gpu) -> [String; 7] {
    [
        gpu.index.to_string(),
        gpu.minor.0.to_string(),
        gpu.model.clone(),
        gpu.brand.name().into(),
        gpu.uuid.clone(),
        format!("{:0>16}", gpu.bus_id.unwrap_or_default().to_string()),
        gpu.arch_name().into(),
    ]
}

fn block(labels: &str, values: &[String]) -> String {
    let labels = labels.split(',').map(|label| format!("{label}:"));
    labels.zip(values).map(|(label, value)| format!("{label:<15} {value}\n")).collect()
}
