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

enum Place {
    Nowhere,
    /// Locations are relative to the first directory, and must end up under one of them.
    Directories(Vec<PathBuf>),
    Resolver(Resolver),
    /// A location is an index into these, and no file is opened.
    Weights(Vec<Constant>),
}

pub struct ExternalData {
    place: Place,
    opened: Mutex<HashMap<String, Source>>,
}

impl ExternalData {
    fn new(place: Place) -> Self {
        Self {
            place,
            opened: Mutex::default(),
        }
    }

    pub fn nowhere() -> Self {
        Self::new(Place::Nowhere)
    }

    pub fn resolved_by(resolver: Resolver) -> Self {
        Self::new(Place::Resolver(resolver))
    }

    pub fn among(weights: Vec<Constant>) -> Self {
        Self::new(Place::Weights(weights))
    }

    pub fn within(directory: &Path) -> io::Result<Self> {
        Ok(Self::new(Place::Directories(vec![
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
        Ok(Self::new(Place::Directories(
            directories.collect::<io::Result<_>>()?,
        )))
    }

    /// The path that a location stands for, if locations are paths.
    pub fn path(&self, location: &str) -> Option<PathBuf> {
        let Place::Directories(directories) = &self.place else {
            return None;
        };
        Some(directories[0].join(location))
    }

    /// The weight at a location, if weights were given in place of files.
    pub fn weight(&self, location: &str) -> Result<Option<&Constant>> {
        let Place::Weights(weights) = &self.place else {
            return Ok(None);
        };
        let (weight, count) = (
            location
                .parse()
                .ok()
                .and_then(|index: usize| weights.get(index)),
            weights.len(),
        );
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
        let source = match &self.place {
            Place::Nowhere | Place::Weights(_) => {
                return Err(invalid!(
                    "its data is in the file {location:?}; load the model from a path, or give a directory or resolver"
                ));
            }
            Place::Resolver(resolver) => {
                resolver(location).map_err(|error| Error::read(location, &error))?
            }
            Place::Directories(directories) => {
                let path = directories[0].join(location);
                let real = path
                    .canonicalize()
                    .map_err(|error| Error::read(&path, &error))?;
                let is_inside = directories
                    .iter()
                    .any(|directory| real.starts_with(directory));
                ensure!(
                    is_inside,
                    "external data {location:?} is a link that leads outside the model's directory"
                );
                Source::open(&real, opened.len() < MOST_OPEN_FILES)
                    .map_err(|error| Error::read(&path, &error))?
            }
        };
        opened.insert(location.to_owned(), source.clone());
        Ok(source)
    }
}
