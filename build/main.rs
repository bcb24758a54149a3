//! Translates `src/kernels` to CUDA C++, checks the LibTorch version, and records where its
//! libraries are, so that programs start without `LD_LIBRARY_PATH`.

mod expressions;
mod items;

use std::{env, fs, path::Path};

const TORCH_VERSION: &str = "2.11";

fn main() {
    translate_kernels();
    link_libtorch();
}

/// Writes `kernels.cu` to `OUT_DIR`, from the modules that `src/kernels/mod.rs` declares.
fn translate_kernels() {
    println!("cargo::rerun-if-changed=src/kernels");
    let parse_module = |name: &str| {
        let text =
            fs::read_to_string(format!("src/kernels/{name}.rs")).expect("a module has a file");
        syn::parse_file(&text).map_err(|error| format!("src/kernels/{name}.rs: {error}"))
    };
    let translate = || {
        let mut unit = items::TranslationUnit::default();
        for item in parse_module("mod")?.items {
            let syn::Item::Mod(module) = item else { continue };
            if module.ident != "intrinsics" {
                unit.add_items(&parse_module(&module.ident.to_string())?.items)
                    .map_err(|cause| format!("src/kernels/{}.rs: {cause}", module.ident))?;
            }
        }
        Ok::<_, String>(unit.into_source())
    };
    let path = Path::new(&env::var("OUT_DIR").expect("Cargo sets OUT_DIR")).join("kernels.cu");
    match translate() {
        Ok(source) => fs::write(path, source).expect("OUT_DIR is writable"),
        Err(cause) => println!("cargo::error={cause}"),
    }
}

fn link_libtorch() {
    println!("cargo::rustc-env=KRONRL_TORCH_VERSION={TORCH_VERSION}");
    let declared = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names its library directory");
    let lib = fs::canonicalize(&declared).unwrap_or_else(|error| panic!("{declared}: {error}"));

    match read_header_version(&lib) {
        Some(actual) if actual != TORCH_VERSION => println!(
            "cargo::error=kronrl needs LibTorch {TORCH_VERSION}, but {} is {actual}",
            lib.display()
        ),
        _ => {}
    }
    println!("cargo::metadata=libtorch_lib={}", lib.display());
    // The Python package finds LibTorch in the torch wheel that is installed beside it.
    let is_package = env::var_os("CARGO_FEATURE_PYTHON").is_some();
    let rpath = if is_package { Path::new("$ORIGIN/../torch/lib") } else { &lib };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", rpath.display());
}

/// "major.minor" from the headers beside `lib`. They moved in LibTorch 2.10.
fn read_header_version(lib: &Path) -> Option<String> {
    ["headeronly", "csrc/api/include/torch"].iter().find_map(|directory| {
        let path = lib.join(format!("../include/torch/{directory}/version.h"));
        let header = fs::read_to_string(path).ok()?;
        let parse_number = |component: &str| {
            let define = format!("#define TORCH_VERSION_{component} ");
            header.lines().find_map(|line| line.strip_prefix(&define))
        };
        Some(format!("{}.{}", parse_number("MAJOR")?, parse_number("MINOR")?))
    })
}
