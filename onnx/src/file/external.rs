//! Finds the files that hold a model's external data, and keeps a model from naming any other.

use std::collections::HashMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tindra_ir::Constant;

use super::source::Source;
use crate::error::{Error, Result, ensure, invalid};

/// Some exporters write a file for each tensor, which would use up the process's descriptors.
const MOST_OPEN_FILES: usize = 8;

type Resolver = Box<dyn Fn(&str) -> io::Result<Source> + Send + Sync>;

/// How the locations that a model states are turned into data.
enum DataLookup {
    Nowhere,
    /// Locations are relative to the first directory, and must end up under one of them.
    Directories(Vec<PathBuf>),
    Resolver(Resolver),
    /// A location is an index into these, and no file is opened.
    Weights(Vec<Constant>),
    /// Only the files that have been found already. Another may be newer than the model.
    Closed,
}

pub struct ExternalData {
    lookup: DataLookup,
    opened: Mutex<HashMap<String, Source>>,
}

impl ExternalData {
    fn new(lookup: DataLookup) -> Self {
        Self {
            lookup,
            opened: Mutex::default(),
        }
    }

    pub fn nowhere() -> Self {
        Self::new(DataLookup::Nowhere)
    }

    pub fn resolved_by(resolver: Resolver) -> Self {
        Self::new(DataLookup::Resolver(resolver))
    }

    pub fn among(weights: Vec<Constant>) -> Self {
        Self::new(DataLookup::Weights(weights))
    }

    pub fn within(directory: &Path) -> io::Result<Self> {
        Ok(Self::new(DataLookup::Directories(vec![
            directory.canonicalize()?,
        ])))
    }

    /// Download caches link a model and its data into one store, so the directory that the model
    /// really lies in is allowed too.
    pub fn beside(model: &Path) -> io::Result<Self> {
        let paths = [std::path::absolute(model)?, model.canonicalize()?];
        let directories = paths
            .iter()
            .map(|path| path.parent().unwrap_or(path).canonicalize());
        Ok(Self::new(DataLookup::Directories(
            directories.collect::<io::Result<_>>()?,
        )))
    }

    /// The files at these locations, [closed](Source::closed). `None` if locations are no paths.
    pub fn closed(
        &self,
        locations: impl IntoIterator<Item: AsRef<str>>,
        memory_left: &mut u64,
    ) -> Option<Self> {
        if !matches!(self.lookup, DataLookup::Directories(_)) {
            return None;
        }
        let mut found = HashMap::new();
        for location in locations {
            let location = location.as_ref();
            if let Ok(source) = self.open(location) {
                found.insert(location.to_owned(), source.closed(memory_left));
            }
        }
        Some(Self {
            lookup: DataLookup::Closed,
            opened: Mutex::new(found),
        })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        opened.values().try_for_each(Source::check_unchanged)
    }

    /// The path that a location stands for, if locations are paths.
    pub fn path(&self, location: &str) -> Option<PathBuf> {
        let DataLookup::Directories(directories) = &self.lookup else {
            return None;
        };
        Some(directories[0].join(location))
    }

    /// The weight at a location, if weights were given in lookup of files.
    pub fn weight(&self, location: &str) -> Result<Option<&Constant>> {
        let DataLookup::Weights(weights) = &self.lookup else {
            return Ok(None);
        };
        let index: Option<usize> = location.parse().ok();
        let weight = index.and_then(|index| weights.get(index));
        let count = weights.len();
        ensure!(
            weight.is_some(),
            "its location is {location:?}, which is no index among the {count} weights given"
        );
        Ok(weight)
    }

    pub fn open(&self, location: &str) -> Result<Source> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(source) = opened.get(location) {
            return Ok(source.clone());
        }
        let descends =
            |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(
            !location.is_empty() && Path::new(location).components().all(descends),
            "external data must lie under the model's directory, but its location is {location:?}"
        );
        let source = match &self.lookup {
            DataLookup::Nowhere | DataLookup::Weights(_) => {
                return Err(invalid!(
                    "its data is in the file {location:?}; load the model from a path, or give a \
                     directory or resolver"
                ));
            }
            DataLookup::Closed => {
                return Err(invalid!(
                    "its data is in the file {location:?}, which could not be read when the model \
                     was loaded"
                ));
            }
            DataLookup::Resolver(resolver) => {
                resolver(location).map_err(|error| Error::read(location, &error))?
            }
            DataLookup::Directories(directories) => {
                let path = directories[0].join(location);
                let real = path
                    .canonicalize()
                    .map_err(|error| Error::read(&path, &error))?;
                // The location stays within the directory, but a symbolic link on it might not.
                let is_inside = directories
                    .iter()
                    .any(|directory| real.starts_with(directory));
                ensure!(
                    is_inside,
                    "external data {location:?} is a link that leads outside the model's directory"
                );
                let keep_open = opened.len() < MOST_OPEN_FILES;
                Source::open(&real, keep_open).map_err(|error| Error::read(&path, &error))?
            }
        };
        opened.insert(location.to_owned(), source.clone());
        Ok(source)
    }
}
