//! The IR lets names repeat or be absent. In ONNX each must be unique, across nested graphs too.

use std::collections::{HashMap, HashSet};

/// Gives out the names of either values or nodes.
pub struct Names {
    /// The main graph's own, which nothing else may take first.
    reserved: HashSet<String>,
    given: HashSet<String>,
    suffixes: HashMap<String, usize>,
}

impl Names {
    pub fn new<'a>(reserved: impl Iterator<Item = &'a str>) -> Self {
        Self {
            reserved: reserved.map(str::to_owned).collect(),
            given: HashSet::new(),
            suffixes: HashMap::new(),
        }
    }

    /// This very name for the first who asks, even if it is reserved.
    pub fn own(&mut self, name: &str) -> String {
        if self.given.insert(name.to_owned()) {
            name.to_owned()
        } else {
            self.fresh(name)
        }
    }

    /// A name that is neither reserved nor given: `stem`, with a number if need be.
    pub fn fresh(&mut self, stem: &str) -> String {
        let mut name = stem.to_owned();
        while self.reserved.contains(&name) || !self.given.insert(name.clone()) {
            let suffix = self.suffixes.entry(stem.to_owned()).or_default();
            *suffix += 1;
            name = format!("{stem}_{suffix}");
        }
        name
    }
}
