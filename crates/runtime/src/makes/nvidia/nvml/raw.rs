//! The NVML calls that nvml-wrapper lacks, or has only in a version that old drivers lack.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH, nvmlMemory_t,
    nvmlReturn_t,
};

type Getter<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;

/// Loads a library for good, so that a later `dlopen` of its SONAME finds this one.
pub fn preload(path: &Path) {
    if let Ok(path) = CString::new(path.as_os_str().as_bytes()) {
        // SAFETY: this is the host's own driver, which we trust as we do NVML itself.
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) };
    }
}

/// `nvmlSetMemoryLimits_v1_t`. It has no version field.
#[repr(C)]
pub struct MemoryLimits {
    cgroup: *const libc::c_char,
    soft: u64,
    hard: u64,
}

/// The call is newer than nvml-wrapper, so it is looked up in the library that is loaded.
pub fn memory_limit_call(library: &Path) -> Option<Getter<MemoryLimits>> {
    let path = CString::new(library.as_os_str().as_bytes()).ok()?;
    // SAFETY: this loads nothing, and the reference that it takes is never given back. The symbol
    // has this signature in nvml.h, and a null pointer becomes `None`.
    unsafe {
        let handle = std::ptr::NonNull::new(libc::dlopen(
            path.as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        ))?;
        let symbol = libc::dlsym(handle.as_ptr(), c"nvmlDeviceSetMemoryLimits_v1".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Getter<MemoryLimits>>>(symbol)
    }
}

pub fn set_memory_limits(
    call: Getter<MemoryLimits>,
    device: &Device,
    cgroup: &Path,
    [soft, hard]: [u64; 2],
) -> Result<(), NvmlError> {
    let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
    get(device, &call, MemoryLimits { cgroup: cgroup.as_ptr(), soft, hard }).map(drop)
}

/// Unlike the second version of this call, the first also answers where there is no libcuda.
pub fn cuda_version(nvml: &Nvml) -> Option<i32> {
    let call = nvml.lib().nvmlSystemGetCudaDriverVersion.as_ref().ok()?;
    let mut version = 0;
    // SAFETY: NVML is initialised, and writes one int.
    nvml_try(unsafe { call(&mut version) }).ok().map(|()| version)
}

/// As a number, so that a brand newer than nvml-wrapper is no error.
pub fn brand(device: &Device) -> Result<u32, NvmlError> {
    get(device, nvml_sym(device.nvml().lib().nvmlDeviceGetBrand.as_ref())?, 0)
}

pub fn memory(device: &Device) -> Result<u64, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    Ok(get(device, call, nvmlMemory_t { total: 0, free: 0, used: 0 })?.total)
}

/// The GPU instance and the compute instance of a MIG device.
pub fn instance_ids(mig: &Device) -> Result<[u32; 2], NvmlError> {
    let lib = mig.nvml().lib();
    Ok([
        get(mig, nvml_sym(lib.nvmlDeviceGetGpuInstanceId.as_ref())?, 0)?,
        get(mig, nvml_sym(lib.nvmlDeviceGetComputeInstanceId.as_ref())?, 0)?,
    ])
}

/// nvml-wrapper's own call always answers that it does not know.
pub fn link_ends_at_switch(device: &Device, link: u32) -> bool {
    let Ok(call) = &device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType else {
        return false;
    };
    let mut kind = 0;
    // SAFETY: the handle belongs to a live `Nvml`, and the call writes one enum.
    let answered = nvml_try(unsafe { call(device.handle(), link, &mut kind) }).is_ok();
    answered && kind == nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH
}

fn get<T>(device: &Device, call: &Getter<T>, mut value: T) -> Result<T, NvmlError> {
    // SAFETY: the handle belongs to a live `Nvml`, and each of these calls uses one `T`.
    nvml_try(unsafe { call(device.handle(), &mut value) })?;
    Ok(value)
}
