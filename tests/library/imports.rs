//! The top-level modules form layers, with no import cycle.

use std::{fs, path::Path};

/// A module may import only those before it.
const LAYERS: [&str; 20] = [
    "error",
    "kernels",
    "random",
    "parallel",
    "spaces",
    "config",
    "ops",
    "archive",
    "nn",
    "optim",
    "env",
    "distributed",
    "policy",
    "rollout",
    "train",
    "run",
    "report",
    "online",
    "cli",
    "python",
];
/// The items that the crate root re-exports, and their modules.
const ROOT_ITEMS: [(&str, &str); 4] =
    [("Config", "config"), ("Policy", "policy"), ("Trainer", "train"), ("Run", "run")];

/// The code of a file or a directory, without comments and unit tests.
fn read_code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .map(|entry| read_code(&entry.unwrap().path()))
            .collect();
    }
    let text =
        if path.ends_with("tests.rs") { String::new() } else { fs::read_to_string(path).unwrap() };
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).map(str::trim).collect()
}

/// The first segment of each path after `crate::`.
fn list_imports(after_crate: &str) -> Vec<&str> {
    let mut starts = vec![0];
    let mut depth = 0;
    for (index, character) in
        after_crate.char_indices().take_while(|_| after_crate.starts_with('{'))
    {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => starts.push(index + 1),
            _ => {}
        }
    }
    starts
        .into_iter()
        .filter_map(|start| {
            after_crate[start..].trim_start().split(|c: char| !c.is_alphanumeric()).next()
        })
        .collect()
}

#[test]
fn each_module_imports_only_lower_layers() {
    let mut import_count = 0;
    for (index, module) in LAYERS.iter().enumerate() {
        let directory = Path::new("src").join(module);
        let code =
            read_code(&if directory.is_dir() { directory } else { directory.with_extension("rs") });
        for name in code.split("crate::").skip(1).flat_map(list_imports) {
            let imported = ROOT_ITEMS
                .iter()
                .find(|(item, _)| *item == name)
                .map_or(name, |(_, module)| module);
            assert!(!LAYERS[index + 1..].contains(&imported), "`{module}` imports `{imported}`");
            import_count += usize::from(LAYERS.contains(&imported));
        }
    }
    assert!(import_count > 100);
    // Besides the layers there are `lib.rs` and `main.rs`.
    assert_eq!(fs::read_dir("src").unwrap().count(), LAYERS.len() + 2);
}
