//! Results are written to standard output, and status messages to standard error.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    path::Path,
};

use crate::{Error, Result};

/// Prints a result. A closed pipe, as with `head`, is not an error.
pub fn print_result(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::io("write to", Path::new("standard output"))(error))
        }
        _ => Ok(()),
    }
}

/// Prints a result as one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_result(serde_json::to_string(value).expect("results have only string keys"))
}

/// Prints a status message. Write errors are ignored, so that a run survives a closed terminal.
pub fn print_status(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Quotes `path` as a single shell argument.
pub fn quote_path(path: &Path) -> String {
    let path =
        if path.to_string_lossy().starts_with('-') { &Path::new(".").join(path) } else { path };
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into()
}

/// Formats `count` with three significant digits and an SI suffix, such as 2.05M.
pub fn format_count(count: f64) -> String {
    let (scale, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| count >= scale * 0.9995)
        .unwrap_or((1.0, ""));
    let scaled = count / scale;
    let decimals = if scale == 1.0 || scaled >= 99.95 {
        0
    } else if scaled >= 9.995 {
        1
    } else {
        2
    };
    format!("{scaled:.decimals$}{suffix}")
}

/// Formats `rows` in left-aligned columns.
pub fn format_table(rows: &[Vec<String>]) -> String {
    let column_width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let format_row = |row: &Vec<String>| {
        let cells: String = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}  ", column_width(column)))
            .collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

/// Rejects an output `path` that would overwrite a policy or another file of a run.
pub fn ensure_not_run_file(path: &Path) -> Result<()> {
    let has_run_extension = path.extension().is_some_and(|extension| {
        ["safetensors", "toml", "csv"].iter().any(|reserved| extension == *reserved)
    });
    if has_run_extension && path.exists() {
        Err(Error::file(path, "would be overwritten: choose another name"))
    } else {
        Ok(())
    }
}
