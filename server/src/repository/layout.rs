//! Finds models and their versions on disk.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use crate::{Error, Result, Source};

pub(super) const CONFIG_FILE: &str = "config.pbtxt";
const MODEL_FILE: &str = "model.onnx";
const TOKENIZER_FILE: &str = "tokenizer.json";
const LONGEST_NAME: usize = 255;

/// Where one model's files are.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Layout {
    /// One version: a `.onnx` file, and perhaps a folder with its tokenizer.
    File(PathBuf, Option<PathBuf>),
    /// One version: a folder with the model in it.
    Folder(PathBuf),
    /// A folder for each version, named by its number.
    Versioned(PathBuf),
}

/// The files of one version.
#[derive(Clone)]
pub(super) struct VersionFiles {
    pub(super) model: PathBuf,
    pub(super) text_folder: Option<PathBuf>,
    /// Whether the folder was named as one for text, so that a fault in it fails the load.
    pub(super) is_for_text: bool,
}

/// A source, whose kind is settled when the server starts.
pub(super) enum Root {
    Model(String, Layout),
    Repository(PathBuf),
}

impl Root {
    pub(super) fn open(source: &Source) -> Result<Self> {
        let path = &source.path;
        let unreadable = |error| Error::Settings(format!("cannot read {path:?}: {error}"));
        let layout = if std::fs::metadata(path).map_err(unreadable)?.is_dir() {
            let children = children(path).map_err(unreadable)?;
            let is_model_folder = |(name, child): (&String, &PathBuf)| {
                name != "onnx" && child.is_dir() && Layout::of(child).is_some()
            };
            // Unless the folder is given a name, a file with a name of its own may get company.
            let has_own_name =
                |file: PathBuf| file.parent() == Some(path) && !file.ends_with(MODEL_FILE);
            let is_loose =
                source.name.is_none() && tindra_text::model_file(path).is_ok_and(has_own_name);
            match Layout::of(path) {
                Some(Layout::Folder(_))
                    if !has_tokenizer(path)
                        && (is_loose || children.iter().any(is_model_folder)) =>
                {
                    None
                }
                layout => layout,
            }
        } else {
            Some(Layout::File(path.clone(), source.text_folder.clone()))
        };
        let Some(layout) = layout else {
            return Ok(Self::Repository(path.clone()));
        };

        let name = source.name.clone().unwrap_or_else(|| default_name(path));
        if name.is_empty() || name.len() > LONGEST_NAME || name.contains('/') {
            return Err(Error::Settings(format!(
                "{name:?} cannot name a model: a name has 1 to {LONGEST_NAME} bytes, and no slash"
            )));
        }
        Ok(Self::Model(name, layout))
    }

    /// Its models as they are now, by name.
    pub(super) fn models(&self) -> io::Result<Vec<(String, Layout)>> {
        let folder = match self {
            Self::Model(name, layout) => return Ok(vec![(name.clone(), layout.clone())]),
            Self::Repository(folder) => folder,
        };
        let mut models = Vec::new();
        for (name, path) in children(folder)? {
            match Layout::of(&path) {
                Some(layout @ Layout::File(..)) => models.push((stem(&path), layout)),
                Some(layout) => models.push((name, layout)),
                None => {}
            }
        }
        Ok(models)
    }
}

/// The entries of a folder by name, but for hidden ones.
fn children(folder: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut children = BTreeMap::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') {
            children.insert(name, entry.path());
        }
    }
    Ok(children)
}

fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    stem.to_string_lossy().into_owned()
}

/// A file's name without its extension, or a folder's. `model.onnx` tells nothing, so it goes by
/// its folder.
fn default_name(path: &Path) -> String {
    if !path.is_dir() && !path.ends_with(MODEL_FILE) {
        return stem(path);
    }
    // A path such as `..` has no name of its own.
    let whole = match path.file_name() {
        Some(_) => std::path::absolute(path),
        None => path.canonicalize(),
    };
    let whole = whole.unwrap_or_else(|_| path.to_owned());
    let mut names = whole.iter().rev().map(|name| name.to_string_lossy());
    let is_telling = |name: &str| ![MODEL_FILE, "onnx", "/", ".."].contains(&name);
    let name = names.find(|name| is_telling(name));
    name.map_or_else(|| stem(path), Into::into)
}

fn has_tokenizer(folder: &Path) -> bool {
    folder.join(TOKENIZER_FILE).is_file()
}

/// The folders of versions, by number. As in Triton, a name that starts with 0 is none.
fn numbered(folder: &Path) -> io::Result<BTreeMap<u64, PathBuf>> {
    let version = |(name, path): (String, PathBuf)| {
        let number: u64 = name.parse().ok()?;
        (number > 0 && number.to_string() == name && path.is_dir()).then_some((number, path))
    };
    Ok(children(folder)?.into_iter().filter_map(version).collect())
}

/// Joins a name from a model's configuration to its folder, which it may not leave.
pub(super) fn inside(folder: &Path, setting: &str, name: &str) -> Result<PathBuf, String> {
    let mut parts = Path::new(name).components();
    if parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        Ok(folder.join(name))
    } else {
        Err(format!("{setting} {name:?} leaves the model's folder"))
    }
}

impl Layout {
    fn of(path: &Path) -> Option<Self> {
        let path = path.to_owned();
        if path.is_file() {
            let is_model = path.extension()?.eq_ignore_ascii_case("onnx");
            return is_model.then_some(Self::File(path, None));
        }
        if path.join(CONFIG_FILE).is_file() || !numbered(&path).ok()?.is_empty() {
            return Some(Self::Versioned(path));
        }
        let is_model = has_tokenizer(&path) || tindra_text::model_file(&path).is_ok();
        is_model.then_some(Self::Folder(path))
    }

    /// The folder that may hold a `config.pbtxt`.
    pub(super) fn config_folder(&self) -> Option<&Path> {
        match self {
            Self::Versioned(folder) => Some(folder),
            Self::File(..) | Self::Folder(_) => None,
        }
    }

    /// Its versions, by number. `file_name` is the configured name of the model in each, if any.
    pub(super) fn versions(&self, file_name: &str) -> Result<BTreeMap<u64, VersionFiles>, String> {
        let text_folder = |folder: &Path| has_tokenizer(folder).then(|| folder.to_owned());
        let only = match self {
            Self::File(model, text_folder) => VersionFiles {
                model: model.clone(),
                text_folder: text_folder.clone(),
                is_for_text: false,
            },
            Self::Folder(folder) => VersionFiles {
                model: tindra_text::model_file(folder).map_err(|error| error.to_string())?,
                text_folder: text_folder(folder),
                is_for_text: true,
            },
            Self::Versioned(folder) => {
                let unreadable = |error| format!("cannot read {folder:?}: {error}");
                let mut versions = BTreeMap::new();
                for (number, folder) in numbered(folder).map_err(unreadable)? {
                    let files = VersionFiles {
                        model: model_in_version(&folder, file_name)?,
                        text_folder: text_folder(&folder),
                        is_for_text: false,
                    };
                    versions.insert(number, files);
                }
                return Ok(versions);
            }
        };
        Ok(BTreeMap::from([(1, only)]))
    }
}

fn model_in_version(folder: &Path, file_name: &str) -> Result<PathBuf, String> {
    let usual = folder.join(MODEL_FILE);
    let model = match file_name {
        "" => tindra_text::model_file(folder).unwrap_or(usual),
        name => inside(folder, "default_model_filename", name)?,
    };
    // A model with external data may be a folder of that name.
    Ok(if model.is_dir() {
        model.join(MODEL_FILE)
    } else {
        model
    })
}
