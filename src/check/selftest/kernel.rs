//! Running a small kernel on an NVIDIA GPU. It is PTX, which the driver compiles itself, so no CUDA
//! toolkit is needed.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use anyhow::{Result, bail};
use rungpu_runtime::cuda_call;
use rungpu_runtime::makes::nvidia::cuda::Cuda;

const PTX: &str = concat!(include_str!("square.ptx"), "\0");

const THREADS: u32 = 256;

/// A context, a module, a function or a stream.
type Handle = *mut c_void;

/// Has the first visible GPU compute, checks the result, and returns how many numbers it has.
pub fn prove(cuda: &Cuda) -> Result<u32> {
    let input = Vec::from_iter((0..THREADS).map(|index| 1000 + index * 7));
    let output = square(cuda, &input)?;
    for ((index, number), found) in (0..).zip(input).zip(output) {
        let expected = number * number + index;
        if found != expected {
            bail!("cuLaunchKernel: result {index} is {found}, but it should be {expected}");
        }
    }
    Ok(THREADS)
}

fn square(cuda: &Cuda, input: &[u32]) -> Result<Vec<u32>> {
    let (mut device, mut memory, size) = (0, 0, size_of_val(input));
    let [mut context, mut module, mut kernel]: [Handle; 3] = [null_mut(); 3];
    let mut output = vec![0u32; input.len()];
    let threads = c_uint::try_from(input.len())?;
    // SAFETY: the signatures are those of CUDA's `cuda.h`. Each pointer is to a local that
    // outlives the call, both strings end in NUL, and both buffers have `size` bytes.
    unsafe {
        cuda_call!(cuda, "cuDeviceGet", &mut device => *mut c_int, 0 => c_int);
        cuda_call!(cuda, "cuDevicePrimaryCtxRetain", &mut context => *mut Handle, device => c_int);
        cuda_call!(cuda, "cuCtxSetCurrent", context => Handle);
        cuda_call!(cuda, "cuModuleLoadData", &mut module => *mut Handle, PTX.as_ptr() => *const u8);
        cuda_call!(cuda, "cuModuleGetFunction", &mut kernel => *mut Handle, module => Handle,
            c"square".as_ptr() => *const c_char);
        cuda_call!(cuda, "cuMemAlloc_v2", &mut memory => *mut u64, size => usize);
        cuda_call!(cuda, "cuMemcpyHtoD_v2", memory => u64, input.as_ptr() => *const u32,
            size => usize);
        let mut parameters = [&raw mut memory];
        // One block of `threads` threads, with no shared memory, on the default stream.
        cuda_call!(cuda, "cuLaunchKernel", kernel => Handle, 1 => c_uint, 1 => c_uint, 1 => c_uint,
            threads => c_uint, 1 => c_uint, 1 => c_uint, 0 => c_uint, null_mut() => Handle,
            parameters.as_mut_ptr() => *mut *mut u64, null_mut() => *mut Handle);
        cuda_call!(cuda, "cuCtxSynchronize");
        cuda_call!(cuda, "cuMemcpyDtoH_v2", output.as_mut_ptr() => *mut u32, memory => u64,
            size => usize);
    }
    Ok(output)
}
