//! libcuda's driver API, as far as it describes a GPU that has no NVML.
//!
//! libcuda starts threads and can hang: call this only in a child process, whose exit frees
//! everything.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use libloading::{Library, Symbol};

use crate::gpu::{Gpu, Vendor};
use crate::version::Version;

const NAME: &str = "libcuda.so.1";
/// The attributes of a device that make its compute capability.
const ARCH_MAJOR: c_int = 75;
const ARCH_MINOR: c_int = 76;

pub struct Cuda(&'static Library);

/// Calls the function of that name, whose parameters have the given types.
#[macro_export]
macro_rules! cuda_call {
    ($cuda:expr, $name:literal $(, $argument:expr => $type:ty)*) => {{
        let function = $cuda.function::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>($name)?;
        $cuda.check($name, function($($argument),*))?
    }};
}

/// libcuda and NVML give 12.4 as 12040.
pub fn version_of(number: c_int) -> Version {
    Version::new(number / 1000, number % 1000 / 10)
}

impl Cuda {
    /// Loads the library that the dynamic loader finds, and starts the driver.
    pub fn load() -> Result<Self> {
        Self::load_from(Path::new(NAME))
    }

    pub fn load_from(path: &Path) -> Result<Self> {
        // SAFETY: this is the host's own driver, which we trust as we do NVML. It is never
        // unloaded, since its threads would outlive its code.
        let library = unsafe { Library::new(path) }.context("dlopen")?;
        let cuda = Self(Box::leak(Box::new(library)));
        // SAFETY: the signature is that of CUDA's `cuda.h`, and there is no pointer.
        unsafe { cuda_call!(cuda, "cuInit", 0 => c_uint) };
        Ok(cuda)
    }

    /// The newest CUDA that it supports.
    pub fn version(&self) -> Result<Version> {
        let mut number = 0;
        // SAFETY: the signature is that of `cuda.h`, and `number` outlives the call.
        unsafe { cuda_call!(self, "cuDriverGetVersion", &mut number => *mut c_int) };
        Ok(version_of(number))
    }

    pub fn first_gpu(&self) -> Result<Gpu> {
        let (mut device, mut major, mut minor, mut memory) = (0, 0, 0, 0);
        let (mut name, mut uuid) = ([0u8; 256], [0u8; 16]);
        // SAFETY: the signatures are those of `cuda.h`. Each pointer is to a local that outlives
        // the call, a UUID has 16 bytes, and the name has more room than libcuda is told.
        unsafe {
            cuda_call!(self, "cuDeviceGet", &mut device => *mut c_int, 0 => c_int);
            cuda_call!(self, "cuDeviceGetName", name.as_mut_ptr() => *mut u8, 255 => c_int,
                device => c_int);
            cuda_call!(self, "cuDeviceGetUuid", uuid.as_mut_ptr() => *mut u8, device => c_int);
            cuda_call!(self, "cuDeviceTotalMem_v2", &mut memory => *mut usize, device => c_int);
            for (attribute, value) in [(ARCH_MAJOR, &mut major), (ARCH_MINOR, &mut minor)] {
                cuda_call!(self, "cuDeviceGetAttribute", value => *mut c_int, attribute => c_int,
                    device => c_int);
            }
        }
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
        Ok(Gpu {
            uuid: format!("GPU-{}", groups.join("-")),
            model: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(),
            arch: Some(Version::new(major, minor)),
            memory: Some(u64::try_from(memory)?),
            ..Gpu::new(Vendor::Nvidia)
        })
    }

    /// # Safety
    ///
    /// `T` is the type of the function of that name.
    pub unsafe fn function<T>(&self, name: &str) -> Result<Symbol<'static, T>> {
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.0.get(name.as_bytes()) };
        found.map_err(|_| {
            anyhow!("{name}: {NAME} has no such function, so it is not a whole driver")
        })
    }

    pub fn check(&self, call: &str, code: c_int) -> Result<()> {
        match code {
            0 => Ok(()),
            _ => bail!("{call}: {} ({code})", self.error_name(code).unwrap_or("error".into())),
        }
    }

    fn error_name(&self, code: c_int) -> Option<String> {
        type GetErrorName = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        let mut name = std::ptr::null();
        // SAFETY: the signature is that of `cuda.h`, and on success `name` is a static C string.
        unsafe {
            let status = self.function::<GetErrorName>("cuGetErrorName").ok()?(code, &mut name);
            (status == 0 && !name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into())
        }
    }
}
