//! Downloads models from the Hugging Face hub, into the cache that its other clients use.
//!
//! The variables `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE` apply,
//! as do the system's certificates and proxy settings.
//!
//! The `hf-hub` crate is not used, because with a light client it trusts only built-in
//! certificates, which fails behind a company's proxy, and needs a C build of its ciphers.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use tindra::onnx::{ModelFile, ModelLimits};
use ureq::tls::{RootCerts, TlsConfig};

use crate::folder::{USUAL_MODEL_FILES, choose_model};
use crate::{Error, Result};

/// What this crate reads beside a model, apart from the files whose names end in `config.json`.
const SETTINGS_FILES: [&str; 6] = [
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "modules.json",
    "special_tokens_map.json",
    "tokenizer.json",
];
/// How long the hub may take to accept a connection, and to send any more bytes.
const PATIENCE: Duration = Duration::from_secs(120);

/// Where a repository's description is kept, beside what other clients keep there.
const DESCRIPTION_FILE: &str = ".tindra-main.json";

/// A model in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Download {
    /// The top of its repository, with the tokenizer and the settings if it has any.
    pub folder: PathBuf,
    /// The `.onnx` file.
    pub model: PathBuf,
}

/// Fetches what the cache lacks of `OWNER/NAME` or `OWNER/NAME/FILE`, at its main branch: one
/// model, its external data, and its tokenizer and settings. A terminal gets a progress bar.
///
/// If the hub cannot be reached, what the cache has is used.
///
/// # Errors
/// If the name is malformed, there is no such model, or a file cannot be fetched or stored.
pub fn download(name: &str) -> Result<Download> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(caches?.join("huggingface")));
    let stored_token = || std::fs::read_to_string(home.as_ref()?.join("token")).ok();
    let cache = variable("HF_HUB_CACHE").map(PathBuf::from);
    let Some(cache) = cache.or_else(|| Some(home.as_ref()?.join("hub"))) else {
        return Err(Error::Download("there is no cache; set HF_HOME".into()));
    };
    let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    let hub = Hub {
        endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
        token: variable("HF_TOKEN").or_else(stored_token),
        is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
        cache,
        agent: agent(),
    };
    let cannot = |problem| Error::Download(format!("cannot fetch {name:?}: {problem}"));
    hub.download(name).map_err(cannot)
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

struct Hub {
    endpoint: String,
    token: Option<String>,
    is_offline: bool,
    cache: PathBuf,
    agent: ureq::Agent,
}

/// A repository at one commit, as the hub describes it.
#[derive(Deserialize, Serialize)]
struct Revision {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize, Serialize)]
struct Sibling {
    rfilename: String,
}

fn agent() -> ureq::Agent {
    #[allow(deprecated, reason = "the other provider needs a large C build")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE))
        .timeout_per_read(Some(PATIENCE))
        // A repository that was renamed redirects within the hub.
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost);
    config.build().into()
}

/// Whether a path needs no escaping in a URL, and stays below the folder that it is joined to.
fn is_plain(path: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+=@,".contains(c);
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && part.chars().all(is_allowed);
    path.split('/').all(is_name)
}

impl Hub {
    fn download(&self, name: &str) -> Outcome<Download> {
        let mut parts = name.splitn(3, '/');
        let (Some(owner), Some(project), true) = (parts.next(), parts.next(), is_plain(name))
        else {
            return Err("expected OWNER/NAME or OWNER/NAME/FILE".into());
        };
        let file = parts.next();
        let repository = format!("{owner}/{project}");
        let root = self.cache.join(format!("models--{owner}--{project}"));

        if self.is_offline {
            return cached(&root, file).ok_or("it is not cached, and HF_HUB_OFFLINE is set".into());
        }
        let revision = match self.get(&format!("api/models/{repository}/revision/main")) {
            Ok(mut body) => serde_json::from_slice::<Revision>(&body.read_to_vec()?)?,
            Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
                let problem = "the hub has no such model, or it needs HF_TOKEN";
                return Err(format!("{problem} (status {status})").into());
            }
            Err(error) => return cached(&root, file).ok_or(error.into()),
        };
        self.fetch_revision(&repository, &root, revision, file)
    }

    fn fetch_revision(
        &self,
        repository: &str,
        root: &Path,
        revision: Revision,
        file: Option<&str>,
    ) -> Outcome<Download> {
        let description = serde_json::to_vec(&revision)?;
        let commit = revision.sha;
        if commit.is_empty() || !commit.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(format!("the hub gave the commit {commit:?}").into());
        }
        let names = revision.siblings.into_iter().map(|file| file.rfilename);
        let names: Vec<String> = names.filter(|name| is_plain(name)).collect();
        let model = match file {
            Some(file) if names.iter().any(|name| name == file) => file,
            Some(_) => return Err("the repository has no such file".into()),
            None => choose_model(&names).map_err(|problem| format!("it {problem}"))?,
        };

        let folder = root.join("snapshots").join(&commit);
        let fetch = |name: &str| {
            let route = format!("{repository}/resolve/{commit}/{name}");
            let fetched = self.fetch(&route, name, &folder.join(name));
            fetched.map_err(|error| format!("{name}: {error}"))
        };
        for name in &names {
            // onnxruntime-genai's repositories have a whole folder for each of their models.
            let (place, own_name) = name.rsplit_once('/').unwrap_or(("", name));
            let is_near = place.is_empty() || Path::new(model).parent() == Some(Path::new(place));
            let is_config = name.ends_with("config.json") && (is_near || !place.contains('/'));
            if is_config || (is_near && SETTINGS_FILES.contains(&own_name)) {
                fetch(name)?;
            }
        }
        fetch(model)?;
        let model = folder.join(model);
        // The model says which files hold its weights. If it is damaged, loading will tell.
        if let Ok(opened) = ModelFile::open(&model, &ModelLimits::default()) {
            let data_files = opened.data_files();
            let real_folder = folder.canonicalize()?;
            for name in &names {
                if data_files.contains(&real_folder.join(name)) {
                    fetch(name)?;
                }
            }
        }

        // Only a snapshot that is complete becomes the one to use without the hub.
        let branch = root.join("refs/main");
        if std::fs::read_to_string(&branch).ok().as_ref() != Some(&commit) {
            write_whole(&branch, |file| file.write_all(commit.as_bytes()))?;
        }
        // It only serves when the hub cannot be reached, so a cache that is read-only does without.
        _ = write_whole(&root.join(DESCRIPTION_FILE), |file| {
            file.write_all(&description)
        });
        Ok(Download { folder, model })
    }

    fn get(&self, route: &str) -> Result<ureq::Body, ureq::Error> {
        let endpoint = self.endpoint.trim_end_matches('/');
        let mut request = self.agent.get(format!("{endpoint}/{route}"));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        Ok(request.call()?.into_body())
    }

    fn fetch(&self, route: &str, label: &str, path: &Path) -> Outcome<()> {
        if path.is_file() {
            return Ok(());
        }
        let body = self.get(route)?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = body
            .content_length()
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(style)
            .with_message(label.to_owned());
        let mut reader = bar.wrap_read(body.into_reader());
        let written = write_whole(path, |file| io::copy(&mut reader, file).map(drop));
        bar.finish_and_clear();
        Ok(written?)
    }
}

/// What the cache has of a repository's main branch.
fn cached(root: &Path, file: Option<&str>) -> Option<Download> {
    let commit = std::fs::read_to_string(root.join("refs/main")).ok()?;
    let folder = root.join("snapshots").join(commit.trim());
    let model = match file {
        Some(file) => folder.join(file),
        // The only model in the cache need not be the one that the hub would give.
        None => {
            let description = std::fs::read(root.join(DESCRIPTION_FILE)).unwrap_or_default();
            let names: Vec<String> = match serde_json::from_slice::<Revision>(&description) {
                Ok(revision) => revision.siblings.into_iter().map(|x| x.rfilename).collect(),
                Err(_) => USUAL_MODEL_FILES
                    .into_iter()
                    .filter(|name| folder.join(name).is_file())
                    .map(str::to_owned)
                    .collect(),
            };
            folder.join(choose_model(&names).ok().filter(|name| is_plain(name))?)
        }
    };
    model.is_file().then_some(Download { folder, model })
}

/// Writes a file that appears whole or not at all, even with several writers.
fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut std::fs::File) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    // Made in this way, it gets the usual permissions rather than a temporary file's.
    let create = |path: &Path| std::fs::File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(folder, create)?;
    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
