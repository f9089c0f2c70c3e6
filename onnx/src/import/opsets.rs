//! Which version of each domain holds for the main graph, and inside each function.

use std::collections::HashMap;
use std::ptr;

use crate::proto::{FunctionProto, ModelProto, PRIVATE, PRIVATE_VERSION, STANDARD, standard_as};

/// By function and domain. The model's own imports have the null function.
pub struct Opsets<'a>(HashMap<(*const FunctionProto, &'a str), i64>);

impl<'a> Opsets<'a> {
    pub fn of(model: &'a ModelProto) -> Self {
        let functions = model
            .functions
            .iter()
            .map(|function| (ptr::from_ref(function), &function.opset_import));
        let mut versions = HashMap::new();
        for (owner, imports) in functions.chain([(ptr::null(), &model.opset_import)]) {
            for set in imports {
                // Of a domain that is imported twice, the highest version holds.
                let key = (owner, standard_as(&set.domain));
                let version = versions.entry(key).or_insert(set.version);
                *version = set.version.max(*version);
            }
        }
        Self(versions)
    }

    fn imported(&self, owner: *const FunctionProto, domain: &str) -> Option<i64> {
        self.0.get(&(owner, domain)).copied()
    }

    /// The version of a domain, as a function or else the model imports it.
    pub fn version(&self, within: Option<&FunctionProto>, domain: &str) -> Option<i64> {
        let domain = if domain == PRIVATE { STANDARD } else { domain };
        let own = within.and_then(|function| self.imported(function, domain));
        let imported = own.or_else(|| self.imported(ptr::null(), domain));
        if imported.is_none() && domain != STANDARD {
            // ONNX Runtime's optimiser forgets to import its own domain.
            return Some(1);
        }
        imported
    }

    /// Whether the model has a version of the private domain that this one of Tindra does not know.
    pub fn is_from_newer_tindra(&self) -> bool {
        self.imported(ptr::null(), PRIVATE)
            .is_some_and(|version| version > PRIVATE_VERSION)
    }
}
