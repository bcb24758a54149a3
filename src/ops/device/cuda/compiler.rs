//! Compiles entry points with NVRTC, which needs no GPU.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    fs, ptr,
    sync::OnceLock,
    thread,
};

use cudarc::driver::result::module;

use super::{EntryPoint, Gpu, declare_functions, load_library};
use crate::{Error, Result, kernels::CUDA_SOURCE, ops::libtorch_directory, parallel};

pub(super) const MAX_BLOCK_SIZE: usize = 256;
/// Contraction is off, so that only Rust's `mul_add` is fused and both devices round alike.
const OPTIONS: [&CStr; 4] = [
    c"--std=c++20",
    c"--fmad=false",
    c"--device-as-default-execution-space",
    c"--disable-warnings",
];

type Program = *mut c_void;

declare_functions! {
    /// Zero is success.
    Nvrtc {
        nvrtcCreateProgram: fn(*mut Program, *const c_char, *const c_char, i32, *const c_void, *const c_void) -> i32;
        nvrtcCompileProgram: fn(Program, i32, *const *const c_char) -> i32;
        nvrtcGetProgramLogSize: fn(Program, *mut usize) -> i32;
        nvrtcGetProgramLog: fn(Program, *mut u8) -> i32;
        nvrtcGetCUBINSize: fn(Program, *mut usize) -> i32;
        nvrtcGetCUBIN: fn(Program, *mut u8) -> i32;
        nvrtcDestroyProgram: fn(*mut Program) -> i32;
        nvrtcGetNumSupportedArchs: fn(*mut i32) -> i32;
        nvrtcGetSupportedArchs: fn(*mut u32) -> i32;
    }
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            // NVRTC opens its built-ins by name, and has no rpath to find them with.
            load_shipped_library("libnvrtc-builtins.so")?;
            Self::load(load_shipped_library("libnvrtc.so")?).map_err(|error| error.to_string())
        });
        loaded.as_ref().map_err(|cause| Error::Device(format!("cannot load NVRTC: {cause}")))
    }
}

/// The library whose file name starts with `prefix`, in LibTorch's archive or beside its wheel.
fn load_shipped_library(prefix: &str) -> Result<&'static libloading::Library, String> {
    let directories = [".", "../../nvidia/cu13/lib", "../../nvidia/cuda_nvrtc/lib"]
        .map(|path| libtorch_directory().join(path));
    let mut entries =
        directories.iter().filter_map(|directory| fs::read_dir(directory).ok()).flatten().flatten();
    match entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix)) {
        Some(entry) => load_library(entry.path()).map_err(|error| error.to_string()),
        None => Err(format!(
            "the LibTorch in {} comes without {prefix}",
            libtorch_directory().display()
        )),
    }
}

/// Rejects a compute capability that NVRTC cannot compile for.
pub(in crate::ops) fn check_architecture(architecture: u32) -> Result<()> {
    let (nvrtc, mut count) = (Nvrtc::get()?, 0);
    // SAFETY: the list has the length that the first call reports.
    let supported = unsafe {
        (nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
        let mut supported = vec![0; count as usize];
        (nvrtc.nvrtcGetSupportedArchs)(supported.as_mut_ptr());
        supported
    };
    if supported.contains(&architecture) {
        return Ok(());
    }
    let supported: Vec<_> =
        supported.iter().map(|&supported| format!("{:.1}", f64::from(supported) / 10.0)).collect();
    Err(Error::Device(format!(
        "LibTorch's NVRTC compiles for compute capabilities {}",
        supported.join(", ")
    )))
}

fn name_function(entry_point: &EntryPoint, index: usize) -> String {
    format!("{}{index}", entry_point.label)
}

/// The machine code of these entry points.
pub(in crate::ops::device) fn compile_module(
    entry_points: &[&EntryPoint],
    architecture: u32,
) -> Result<Vec<u8>> {
    let mut source = String::from(CUDA_SOURCE);
    for (index, entry_point) in entry_points.iter().enumerate() {
        source += &format!(
            "extern \"C\" __global__ void __launch_bounds__({MAX_BLOCK_SIZE}) {}({}) {{\n\
             usize thread = ({})blockIdx.x * blockDim.x + threadIdx.x;\nif (thread >= p0) return;\n{}}}\n",
            name_function(entry_point, index),
            entry_point.declare_parameters(),
            if entry_point.is_large { "usize" } else { "u32" },
            entry_point.body,
        );
    }
    let [source, target] = [source, format!("--gpu-architecture=sm_{architecture}")]
        .map(|text| CString::new(text).expect("it has no NUL"));
    let options: Vec<_> = OPTIONS.into_iter().chain([&*target]).map(CStr::as_ptr).collect();
    let (nvrtc, mut program, mut size) = (Nvrtc::get()?, ptr::null_mut(), 0);
    // SAFETY: the strings outlive the calls, and the output has the size that NVRTC reports.
    unsafe {
        (nvrtc.nvrtcCreateProgram)(
            &mut program,
            source.as_ptr(),
            c"kernels.cu".as_ptr(),
            0,
            ptr::null(),
            ptr::null(),
        );
        let has_compiled =
            (nvrtc.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr()) == 0;
        let (get_size, get_output) = match has_compiled {
            true => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            false => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
        };
        get_size(program, &mut size);
        let mut output = vec![0; size];
        get_output(program, output.as_mut_ptr());
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        if has_compiled {
            return Ok(output);
        }
        let log = String::from_utf8_lossy(&output);
        Err(Error::Device(format!(
            "NVRTC failed: {}",
            log.lines().take(12).collect::<Vec<_>>().join("\n")
        )))
    }
}

impl Gpu {
    /// The handle of each entry point. New ones are compiled in parallel, and never unloaded.
    pub(super) fn load_functions(&self, entry_points: &[&EntryPoint]) -> Result<Vec<usize>> {
        let mut functions = self.functions.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let mut missing: Vec<&EntryPoint> = Vec::new();
        for &entry_point in entry_points {
            if !functions.contains_key(entry_point) && !missing.contains(&entry_point) {
                missing.push(entry_point);
            }
        }
        if !missing.is_empty() {
            let batches = missing.chunks(missing.len().div_ceil(parallel::available_threads()));
            let modules: Vec<_> = thread::scope(|scope| {
                let threads: Vec<_> = batches
                    .clone()
                    .map(|batch| scope.spawn(|| compile_module(batch, self.architecture)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().expect("compiling does not panic"))
                    .collect()
            });
            for (batch, code) in batches.zip(modules) {
                let code = code?;
                // SAFETY: the image is NVRTC's output for this GPU.
                let loaded = self.run_outside_captures(|| unsafe {
                    module::load_data(code.as_ptr().cast())
                })??;
                for (index, &entry_point) in batch.iter().enumerate() {
                    let name =
                        CString::new(name_function(entry_point, index)).expect("it has no NUL");
                    // SAFETY: the module is loaded.
                    functions.insert(entry_point.clone(), unsafe {
                        module::get_function(loaded, name)
                    }? as usize);
                }
            }
        }
        Ok(entry_points.iter().map(|entry_point| functions[*entry_point]).collect())
    }
}
