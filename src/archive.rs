//! The container of policies and checkpoints: a safetensors file of matrices, with a JSON
//! header under the metadata key `kronrl`.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use atomic_write_file::AtomicWriteFile;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{
    Error, Result,
    ops::{Element, View, ViewMut},
};

/// The newest format that this release reads, and the one that it writes.
const FORMAT: u32 = 2;
const KEY: &str = "kronrl";

/// A named matrix on the host. One of floats is stored as `F32`, and any other as its bytes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Array {
    name: String,
    is_float: bool,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Array {
    pub fn new<T: Element>(name: String, (rows, cols): (usize, usize), values: &[T]) -> Self {
        let shape = vec![rows, if T::IS_FLOAT { cols } else { cols * size_of::<T>() }];
        Self { name, is_float: T::IS_FLOAT, shape, bytes: bytemuck::cast_slice(values).into() }
    }

    pub fn download<T: Element>(name: String, view: View<T>) -> Result<Self> {
        Ok(Self::new(name, view.shape(), &view.to_vec()?))
    }
}

/// Part of a matrix that a checkpoint holds. One list of these serves to save and to restore.
pub(crate) struct StateTensor<'a> {
    pub name: String,
    is_float: bool,
    bytes: ViewMut<'a, u8>,
}

impl<'a> StateTensor<'a> {
    pub fn new<T: Element>(name: impl Into<String>, view: ViewMut<'a, T>) -> Self {
        Self { name: name.into(), is_float: T::IS_FLOAT, bytes: view.into_bytes() }
    }

    /// The same tensor, named `prefix.name`.
    pub fn with_prefix(self, prefix: &str) -> Self {
        Self { name: format!("{prefix}.{}", self.name), ..self }
    }

    fn shape(&self) -> (usize, usize) {
        let (rows, size) = self.bytes.shape();
        (rows, if self.is_float { size / size_of::<f32>() } else { size })
    }

    pub fn save(self) -> Result<Array> {
        let (shape, bytes) = (<[usize; 2]>::from(self.shape()).into(), self.bytes.view().to_vec()?);
        Ok(Array { name: self.name, is_float: self.is_float, shape, bytes })
    }

    pub fn restore(self, archive: &mut Archive) -> Result<()> {
        let bytes = archive.take_bytes(&self.name, self.is_float, self.shape())?;
        self.bytes.upload(&bytes)
    }
}

/// The part of the header that every format keeps.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    kind: String,
    /// Of `content`, then of every matrix in the order of their names.
    crc32: u32,
    content: Box<RawValue>,
}

fn compute_checksum(content: &RawValue, arrays: &[Array]) -> u32 {
    let mut sorted: Vec<_> = arrays.iter().collect();
    sorted.sort_by_key(|array| &array.name);
    let mut crc = crc32fast::Hasher::new();
    crc.update(content.get().as_bytes());
    sorted.iter().for_each(|array| crc.update(&array.bytes));
    crc.finalize()
}

/// Replaces the file at `path` atomically.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(bytes)?;
        file.commit()
    };
    write().map_err(Error::io("write", path))
}

pub(crate) fn write(
    path: &Path,
    kind: &str,
    content: &impl Serialize,
    arrays: &[Array],
) -> Result<()> {
    let encode = || -> Result<_, Box<dyn std::error::Error>> {
        let content = serde_json::value::to_raw_value(content)?;
        let header = Header {
            format: FORMAT,
            kind: kind.into(),
            crc32: compute_checksum(&content, arrays),
            content,
        };
        let views = arrays.iter().map(|array| {
            let dtype = if array.is_float { Dtype::F32 } else { Dtype::U8 };
            TensorView::new(dtype, array.shape.clone(), &array.bytes)
                .map(|view| (&array.name, view))
        });
        let metadata = HashMap::from([(KEY.into(), serde_json::to_string(&header)?)]);
        Ok(safetensors::serialize(views.collect::<Result<Vec<_>, _>>()?, Some(metadata))?)
    };
    write_atomically(
        path,
        &encode().map_err(|cause| Error::file(path, format!("cannot be encoded: {cause}")))?,
    )
}

/// The matrices of a file that has been read and checked.
#[derive(Debug)]
pub(crate) struct Archive {
    path: PathBuf,
    format: u32,
    arrays: Vec<Array>,
}

impl Archive {
    pub fn read<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<(T, Self)> {
        let mut bytes = Vec::new();
        // Reading no more than the stated length keeps a device or a pipe from filling memory.
        let read = File::open(path)
            .and_then(|file| (&file).take(file.metadata()?.len()).read_to_end(&mut bytes));
        read.map_err(Error::io("read", path))?;

        let foreign_error =
            |cause: String| Error::file(path, format!("is not a kronrl {kind}: {cause}"));
        let unreadable_error =
            |cause| foreign_error(format!("it is truncated, or not a safetensors file ({cause})"));
        let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(unreadable_error)?;
        let header = metadata.metadata().as_ref().and_then(|entries| entries.get(KEY));
        let header = header.ok_or_else(|| foreign_error("another program wrote it".into()))?;

        let mut archive = Self { path: path.into(), format: FORMAT, arrays: Vec::new() };
        let Version { format } =
            serde_json::from_str(header).map_err(|cause| archive.corruption_error(cause))?;
        if format > FORMAT {
            return Err(Error::file(
                path,
                format!(
                    "has format {format}, and this kronrl reads up to format {FORMAT}: upgrade kronrl"
                ),
            ));
        }
        let header: Header =
            serde_json::from_str(header).map_err(|cause| archive.corruption_error(cause))?;
        archive.format = format;
        if header.kind != kind {
            return Err(foreign_error(format!("it is a {}", header.kind)));
        }
        for (name, view) in SafeTensors::deserialize(&bytes).map_err(unreadable_error)?.iter() {
            if ![Dtype::F32, Dtype::U8].contains(&view.dtype()) {
                return Err(
                    archive.corruption_error(format!("`{name}` has the type {}", view.dtype()))
                );
            }
            let (is_float, shape) = (view.dtype() == Dtype::F32, view.shape().into());
            archive.arrays.push(Array {
                name: name.into(),
                is_float,
                shape,
                bytes: view.data().into(),
            });
        }
        if compute_checksum(&header.content, &archive.arrays) != header.crc32 {
            return Err(archive.corruption_error("its checksum does not match"));
        }
        let content = serde_json::from_str(header.content.get())
            .map_err(|cause| archive.corruption_error(cause))?;
        Ok((content, archive))
    }

    /// The format that the file was written in.
    pub fn format(&self) -> u32 {
        self.format
    }

    /// Adds a matrix, for a migration.
    pub fn insert(&mut self, array: Array) {
        self.arrays.push(array);
    }

    /// Renames a matrix if it exists, for a migration.
    pub fn rename(&mut self, old_name: &str, new_name: &str) {
        let arrays = self.arrays.iter_mut().filter(|array| array.name == old_name);
        arrays.for_each(|array| array.name = new_name.into());
    }

    /// Removes the matrix of floats with this name and shape.
    pub fn take(&mut self, name: &str, shape: (usize, usize)) -> Result<Vec<f32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.take_bytes(name, true, shape)?))
    }

    /// Removes the bytes of the matrix with this name, whatever its shape.
    pub fn take_optional_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        let index = self.arrays.iter().position(|array| array.name == name)?;
        Some(self.arrays.swap_remove(index).bytes)
    }

    fn take_bytes(
        &mut self,
        name: &str,
        is_float: bool,
        (rows, cols): (usize, usize),
    ) -> Result<Vec<u8>> {
        let is_match = |array: &Array| {
            array.name == name && array.is_float == is_float && array.shape == [rows, cols]
        };
        match self.arrays.iter().position(is_match) {
            Some(index) => Ok(self.arrays.swap_remove(index).bytes),
            None => {
                Err(self.corruption_error(format!("it has no {rows} × {cols} matrix `{name}`")))
            }
        }
    }

    pub fn corruption_error(&self, cause: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("is corrupt: {cause}"))
    }
}
