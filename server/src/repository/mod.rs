//! The models that are served, and how they follow the files on disk.
//!
//! Loading works on its own record of each model, under a lock that requests never take. It then
//! *publishes* a listing, from which a request takes a version and holds it until its answer.

mod config;
pub(crate) mod interface;
mod layout;
mod served;
mod stamps;
mod tracked;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use layout::{Layout, Root};
pub(crate) use served::ServedModel;
use tracked::{Loading, TrackedModel, When};

use crate::failure::{Answer, Failure};
use crate::shared::lock;
use crate::{Error, Result, ServerBuilder};

pub(crate) struct Repository {
    roots: Vec<Root>,
    /// The name that a repository was given, with that of its only model.
    aliases: BTreeMap<String, String>,
    loading: Loading,
    tracked: Mutex<BTreeMap<String, TrackedModel>>,
    listings: Mutex<BTreeMap<String, Arc<Listing>>>,
    /// Versions that are no longer listed. They are dropped here, away from the network's threads,
    /// once their last request has ended.
    retired: Mutex<Vec<Arc<ServedModel>>>,
    failed_loads: AtomicU64,
}

/// What clients can see of one model.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) versions: BTreeMap<u64, Arc<ServedModel>>,
    /// Why it or one of its versions is not being served, or is out of date.
    pub(crate) problems: BTreeMap<Option<u64>, String>,
}

impl Repository {
    /// Loads every model, and fails unless each has a version to serve.
    pub(crate) fn open(builder: &ServerBuilder) -> Result<Self> {
        let roots = builder.sources.iter().map(Root::open);
        let mut repository = Self {
            roots: roots.collect::<Result<_>>()?,
            aliases: BTreeMap::new(),
            loading: Loading {
                loader: builder.loader.clone(),
                defaults: builder.defaults.clone(),
                settings_by_name: builder.settings_by_name.clone(),
                most_open: builder.limits.open_requests,
            },
            tracked: Mutex::default(),
            listings: Mutex::default(),
            retired: Mutex::default(),
            failed_loads: 0.into(),
        };

        let mut found = BTreeMap::new();
        for (root, source) in repository.roots.iter().zip(&builder.sources) {
            let path = &source.path;
            let unreadable = |error| Error::Settings(format!("cannot read {path:?}: {error}"));
            let models = root.models().map_err(unreadable)?;
            if models.is_empty() && !builder.allows_loading {
                return Err(Error::Settings(format!("there is no model in {path:?}")));
            }
            if let (Some(alias), [(only, _)]) = (&source.name, &models[..]) {
                repository.aliases.insert(alias.clone(), only.clone());
            }
            for (name, layout) in models {
                if found.insert(name.clone(), layout).is_some() {
                    return Err(Error::Settings(format!("two models are named {name:?}")));
                }
            }
        }
        let mut named = builder.settings_by_name.keys();
        if let Some(name) = named.find(|name| !found.contains_key(*name)) {
            let known = Vec::from_iter(found.keys());
            let problem = format!("there are settings for {name:?}, but the models are {known:?}");
            return Err(Error::Settings(problem));
        }

        for (name, layout) in found {
            let problem = repository.load_now(&name, layout).err();
            if repository.find(&name, "").is_err() {
                let problem = problem.unwrap_or_default();
                return Err(Error::Model { name, problem });
            }
        }
        Ok(repository)
    }

    /// The models on disk, and whether every source could be read. The first of a name counts.
    fn scan(&self) -> (BTreeMap<String, Layout>, bool) {
        let mut found = BTreeMap::new();
        let mut is_complete = true;
        for root in self.roots.iter().rev() {
            match root.models() {
                Ok(models) => found.extend(models),
                Err(_) => is_complete = false,
            }
        }
        (found, is_complete)
    }

    /// Takes one look at the files.
    pub(crate) fn poll(&self) {
        let mut tracked = lock(&self.tracked);
        let (found, is_complete) = self.scan();
        // A folder that is being replaced is gone for a moment, so it takes two looks.
        tracked.retain(|name, model| {
            let is_missing = is_complete && !found.contains_key(name);
            let was_missing = std::mem::replace(&mut model.was_missing, is_missing);
            if is_missing && was_missing {
                self.publish(name, None);
            }
            !(is_missing && was_missing)
        });
        for (name, layout) in found {
            let new = || TrackedModel::new(layout.clone());
            let model = tracked.entry(name.clone()).or_insert_with(new);
            model.layout = layout;
            if !model.is_withheld {
                self.refresh(&name, model, When::Settled);
            }
        }
    }

    fn refresh(&self, name: &str, model: &mut TrackedModel, when: When) {
        let failures = model.refresh(name, &self.loading, when);
        self.failed_loads.fetch_add(failures, Relaxed);
        self.publish(name, Some(model));
    }

    fn load_now(&self, name: &str, layout: Layout) -> Result<(), String> {
        let mut tracked = lock(&self.tracked);
        let new = || TrackedModel::new(layout.clone());
        let model = tracked.entry(name.to_owned()).or_insert_with(new);
        model.layout = layout;
        model.is_withheld = false;
        self.refresh(name, model, When::Now);
        model.first_problem().cloned().map_or(Ok(()), Err)
    }

    /// Loads a model for a client, or whatever has changed of it. The name is only compared with
    /// those on disk, and never made into a path.
    pub(crate) fn load(&self, name: &str) -> Answer<()> {
        let layout = self.scan().0.remove(name).ok_or_else(|| no_model(name))?;
        let loaded = self.load_now(name, layout);
        self.free_retired();
        loaded.map_err(|problem| Failure::invalid(format_args!("cannot load {name:?}: {problem}")))
    }

    /// Stops serving a model until a client loads it again. Its open requests go on.
    pub(crate) fn unload(&self, name: &str) -> Answer<()> {
        let mut tracked = lock(&self.tracked);
        let model = tracked.get_mut(name).ok_or_else(|| no_model(name))?;
        model.is_withheld = true;
        model.versions.clear();
        model.problem = Some("unloaded".to_owned());
        self.publish(name, Some(model));
        drop(tracked);
        self.free_retired();
        Ok(())
    }

    /// Shows clients a model as it is now, or else no longer shows it.
    fn publish(&self, name: &str, model: Option<&TrackedModel>) {
        let mut listing = Listing::default();
        if let Some(model) = model {
            let whole = model.problem.clone().map(|problem| (None, problem));
            listing.problems.extend(whole);
            for (&number, version) in &model.versions {
                let problem = version.problem.clone();
                listing.problems.extend(problem.map(|x| (Some(number), x)));
                let served = version.served.clone();
                listing.versions.extend(served.map(|x| (number, x)));
            }
        }
        let listing = Arc::new(listing);
        let old = match model {
            Some(_) => lock(&self.listings).insert(name.to_owned(), listing.clone()),
            None => lock(&self.listings).remove(name),
        };

        for (version, served) in old.iter().flat_map(|old| &old.versions) {
            match listing.versions.get(version) {
                Some(current) if Arc::ptr_eq(current, served) => continue,
                Some(_) => {}
                None => tracing::info!(model = name, version, "unloaded"),
            }
            lock(&self.retired).push(served.clone());
        }
    }

    /// Drops the retired versions that no request holds, and returns their memory to the system.
    pub(crate) fn free_retired(&self) {
        let is_unused = |served: &mut Arc<ServedModel>| Arc::strong_count(served) == 1;
        let unused: Vec<_> = lock(&self.retired).extract_if(.., is_unused).collect();
        if !unused.is_empty() {
            drop(unused);
            tindra::pool::memory::release_freed_memory();
        }
    }

    pub(crate) fn listing(&self, name: &str) -> Answer<Arc<Listing>> {
        let listings = lock(&self.listings);
        let listing = listings
            .get(name)
            .or_else(|| listings.get(self.aliases.get(name)?));
        listing.cloned().ok_or_else(|| no_model(name))
    }

    pub(crate) fn listings(&self) -> BTreeMap<String, Arc<Listing>> {
        lock(&self.listings).clone()
    }

    /// Every version that is being served.
    pub(crate) fn serving(&self) -> Vec<Arc<ServedModel>> {
        let listings = lock(&self.listings);
        let versions = listings.values().flat_map(|x| x.versions.values());
        versions.cloned().collect()
    }

    /// One version of a model. An empty `version` stands for the latest.
    pub(crate) fn find(&self, name: &str, version: &str) -> Answer<Arc<ServedModel>> {
        let listing = self.listing(name)?;
        let Some((_, latest)) = listing.versions.last_key_value() else {
            let reason = listing.problems.values().next_back();
            let reason = reason.map_or("it is loading", String::as_str);
            let problem = format!("the model {name:?} is not ready: {reason}");
            return Err(Failure::new(StatusCode::BAD_REQUEST, problem));
        };
        if version.is_empty() {
            return Ok(latest.clone());
        }
        let number = version.parse().ok();
        let served = number.and_then(|number| listing.versions.get(&number));
        served.cloned().ok_or_else(|| {
            let known = Vec::from_iter(listing.versions.keys());
            Failure::not_found(format_args!(
                "the model {name:?} has no version {version:?}; it serves {known:?}"
            ))
        })
    }

    /// Succeeds if a request for that version could run.
    pub(crate) fn check_ready(&self, name: &str, version: &str) -> Answer<()> {
        if self.find(name, version)?.has_device() {
            return Ok(());
        }
        Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "every worker is lost",
        ))
    }

    pub(crate) fn failed_loads(&self) -> u64 {
        self.failed_loads.load(Relaxed)
    }
}

fn no_model(name: &str) -> Failure {
    Failure::not_found(format_args!("there is no model named {name:?}"))
}
