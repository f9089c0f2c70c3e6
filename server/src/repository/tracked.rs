//! Keeps one model's versions in step with its files.
//!
//! A version is only ever replaced or dropped once something else has loaded, so a broken or
//! half-written file changes nothing for clients.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tindra::ModelBuilder;
use tindra::onnx::{ModelFile, ModelLimits};

use super::config;
use super::layout::{CONFIG_FILE, Layout};
use super::served::{LoadFailure, Recipe, ServedModel};
use super::stamps::Stamps;
use crate::ModelSettings;
use crate::proto::ModelConfig;

/// The files of a folder for text whose change calls for a reload.
const TEXT_FILES: [&str; 11] = [
    "chat_template.jinja",
    "chat_template.json",
    "genai_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

/// How long to wait after a failure that may pass, at first and at most. The pauses double.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
const CHANGED: &str = "its files changed while it was loading";

/// When to load a file that has changed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum When {
    /// Somebody has asked for it, and so knows that it is whole.
    Now,
    /// Once it has stayed the same from one look to the next.
    Settled,
}

/// What all models are loaded with.
pub(super) struct Loading {
    pub(super) loader: ModelBuilder,
    pub(super) defaults: ModelSettings,
    pub(super) settings_by_name: BTreeMap<String, ModelSettings>,
    pub(super) most_open: usize,
}

pub(super) struct TrackedModel {
    pub(super) layout: Layout,
    /// Whether a client has unloaded it.
    pub(super) is_withheld: bool,
    /// Whether it was missing from its repository at the last look.
    pub(super) was_missing: bool,
    /// A fault that concerns all its versions.
    pub(super) problem: Option<String>,
    pub(super) versions: BTreeMap<u64, TrackedVersion>,
    /// The configuration's file at the last look.
    config_seen: Stamps,
    /// The numbers of its versions at the last look.
    versions_seen: Vec<u64>,
}

#[derive(Default)]
pub(super) struct TrackedVersion {
    pub(super) served: Option<Arc<ServedModel>>,
    /// Why the last attempt failed. An earlier one may still be serving.
    pub(super) problem: Option<String>,
    /// The external data that the model named when it was last opened.
    data_files: Vec<PathBuf>,
    /// The files at the last look, and at the last attempt.
    seen: Stamps,
    attempted: Stamps,
    /// When to try the same files again, and how long a pause that ends.
    retry: Option<(Instant, Duration)>,
}

impl TrackedModel {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            is_withheld: false,
            was_missing: false,
            problem: None,
            versions: BTreeMap::new(),
            config_seen: Stamps::default(),
            versions_seen: Vec::new(),
        }
    }

    /// Loads what is new or changed. Returns how many loads failed.
    pub(super) fn refresh(&mut self, name: &str, loading: &Loading, when: When) -> u64 {
        let config_file = self.layout.config_folder().map(|x| x.join(CONFIG_FILE));
        let config_now = Stamps::of(&config_file);
        let config_before = std::mem::replace(&mut self.config_seen, config_now);
        if when == When::Settled && config_before != self.config_seen {
            return 0;
        }

        let refreshed = self.refresh_versions(name, loading, when);
        let problem = refreshed.clone().err();
        let is_new = problem.is_some() && problem != self.problem;
        if is_new && when == When::Settled {
            tracing::error!(model = name, problem, "cannot load");
        }
        self.problem = problem;
        refreshed.unwrap_or(is_new.into())
    }

    fn refresh_versions(
        &mut self,
        name: &str,
        loading: &Loading,
        when: When,
    ) -> Result<u64, String> {
        let config_folder = self.layout.config_folder();
        let config = config_folder.map(config::read).transpose()?.flatten();
        let config = config.as_ref();
        let file_name = config.map_or("", |config| &config.default_model_filename);
        let on_disk = self.layout.versions(file_name)?;
        let seen_before =
            std::mem::replace(&mut self.versions_seen, on_disk.keys().copied().collect());
        let served = || self.versions.values().flat_map(|version| &version.served);
        let needs_text = served().any(|served| served.text.is_some());
        if when == When::Settled {
            // A file that is being rewritten is empty at first, and a folder that is being replaced
            // is gone for a moment.
            let says_something =
                |config: Option<&ModelConfig>| config.is_some_and(|x| *x != ModelConfig::default());
            if !says_something(config) && served().any(|x| says_something(x.config.as_ref())) {
                return Err(format!("its {CONFIG_FILE} is now empty or gone"));
            }
            if !seen_before
                .iter()
                .all(|version| on_disk.contains_key(version))
            {
                return Ok(0);
            }
        }
        let own_settings = loading.settings_by_name.get(name);
        let settings = own_settings
            .unwrap_or(&loading.defaults)
            .or(&loading.defaults);

        // From the latest down, so that an earlier version stands in for one that is broken.
        let mut wanted = Vec::new();
        let mut serving = 0;
        let mut failures = 0;
        for (&version, files) in on_disk.iter().rev() {
            if !config::wants_version(config, version, serving) {
                continue;
            }
            let recipe = Recipe {
                name,
                version,
                files,
                config,
                config_folder: config_folder.unwrap_or(Path::new("")),
                settings: &settings,
                loader: &loading.loader,
                most_open: loading.most_open,
                needs_text,
            };
            let tracked = self.versions.entry(version).or_default();
            failures += u64::from(!tracked.refresh(&recipe, when));
            serving += usize::from(tracked.served.is_some());
            wanted.push(version);
            // An earlier version is not loaded merely because this one has yet to settle.
            if tracked.served.is_none() && tracked.problem.is_none() {
                let mut earlier = self.versions.range(..version);
                if earlier.all(|(_, version)| version.served.is_none()) {
                    break;
                }
            }
        }

        let is_kept = |version: &u64, tracked: &mut TrackedVersion| {
            wanted.contains(version) || (serving == 0 && tracked.served.is_some())
        };
        self.versions.retain(is_kept);
        if wanted.is_empty() {
            return Err("it has no folder for a version that is wanted, such as `1`".to_owned());
        }
        Ok(failures)
    }

    /// The first of its faults, from the latest version down.
    pub(super) fn first_problem(&self) -> Option<&String> {
        let mut versions = self.versions.values().rev();
        let of_version = versions.find_map(|version| version.problem.as_ref());
        self.problem.as_ref().or(of_version)
    }
}

impl TrackedVersion {
    /// Returns false if it has tried to load, and failed.
    fn refresh(&mut self, recipe: &Recipe<'_>, when: When) -> bool {
        let before = std::mem::take(&mut self.seen);
        self.seen = self.stamps(recipe);
        let is_due = self.retry.is_some_and(|(time, _)| time <= Instant::now());
        let is_retry = is_due || (when == When::Now && self.problem.is_some());
        let is_unsettled = when == When::Settled && before != self.seen;
        if (self.seen == self.attempted && !is_retry) || is_unsettled {
            return true;
        }

        let start = Instant::now();
        let Recipe { name, version, .. } = *recipe;
        let loaded = catch_unwind(AssertUnwindSafe(|| self.load(recipe, when)));
        let loaded = loaded.unwrap_or_else(|_| Err("loading it panicked".to_owned().into()));
        let last_retry = self.retry.take();
        match loaded {
            Ok(None) => return true,
            Ok(Some(served)) => {
                let unbatched = served.model.network().max_batched_rows().err();
                let unbatched = unbatched.map(|reason| reason.to_string());
                let seconds = start.elapsed().as_secs_f64();
                tracing::info!(model = name, version, seconds, unbatched, "loaded");
                self.served = Some(Arc::new(served));
                self.problem = None;
            }
            Err(LoadFailure {
                problem,
                is_transient,
            }) => {
                let pause =
                    last_retry.map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
                self.retry = is_transient.then(|| (Instant::now() + pause, pause));
                tracing::error!(model = name, version, problem, "cannot load");
                self.problem = Some(problem);
            }
        }
        self.attempted = self.seen.clone();
        self.problem.is_none()
    }

    /// `None` if its files turn out not to have settled.
    fn load(
        &mut self,
        recipe: &Recipe<'_>,
        when: When,
    ) -> Result<Option<ServedModel>, LoadFailure> {
        let file = ModelFile::open(&recipe.files.model, &ModelLimits::default());
        let file = file.map_err(tindra::Error::from)?;
        let data_files = file.data_files();
        if data_files != self.data_files {
            let was_current = self.seen.are_current();
            self.data_files = data_files;
            self.seen = self.stamps(recipe);
            if when == When::Settled {
                return Ok(None);
            }
            if !was_current {
                return Err(CHANGED.to_owned().into());
            }
        }

        let statistics = self.served.as_ref().map(|old| old.statistics.clone());
        let served = recipe.load(file, statistics.unwrap_or_default())?;
        if !self.seen.are_current() {
            return Err(CHANGED.to_owned().into());
        }
        Ok(Some(served))
    }

    /// Of all files that loading it reads.
    fn stamps(&self, recipe: &Recipe<'_>) -> Stamps {
        let mut paths = vec![recipe.files.model.clone()];
        if let Some(folder) = &recipe.files.text_folder {
            paths.extend(TEXT_FILES.map(|name| folder.join(name)));
        }
        if let Some(ModelConfig { output, .. }) = recipe.config {
            let labels = output.iter().map(|output| &*output.label_filename);
            let names = labels.filter(|name| !name.is_empty()).chain([CONFIG_FILE]);
            paths.extend(names.map(|name| recipe.config_folder.join(name)));
        }
        Stamps::of(paths.iter().chain(&self.data_files))
    }
}
