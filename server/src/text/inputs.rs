//! The texts of a request, read within limits.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use crate::failure::{Answer, Failure, require};

/// The most texts in a request, as with OpenAI.
pub(super) const MOST_TEXTS: usize = 2048;
/// The most bytes of text in a request. Tokenizing them takes several seconds.
const MOST_BYTES: usize = 8 << 20;
/// The most token ids of one text.
const MOST_IDS: usize = 1 << 20;

/// A text, a list of texts, a list of token ids, or a list of such lists.
pub(super) enum Inputs {
    Texts(Vec<String>),
    Ids(Vec<Vec<u32>>),
}

impl Inputs {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Texts(texts) => texts.iter().map(String::len).sum(),
            Self::Ids(lists) => lists.iter().map(Vec::len).sum(),
        }
    }

    /// How many texts there are. Fails unless that and their size are within the limits.
    pub(super) fn count(&self) -> Answer<usize> {
        let count = match self {
            Self::Texts(texts) => texts.len(),
            Self::Ids(lists) => lists.len(),
        };
        require!(count > 0, "the list of texts is empty");
        let bytes = self.bytes();
        if bytes > MOST_BYTES {
            let problem = format!("the texts have {bytes} bytes, but the limit is {MOST_BYTES}");
            return Err(Failure::too_large(problem));
        }
        Ok(count)
    }
}

/// One member of a list. Serde's untagged enums would first copy the whole input, at 32 bytes for
/// each number, and then hide the cause of an error.
enum Member {
    Text(String),
    Id(u32),
    Ids(Vec<u32>),
}

struct MemberVisitor;

impl<'de> Visitor<'de> for MemberVisitor {
    type Value = Member;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a text or token ids")
    }

    fn visit_str<E>(self, text: &str) -> Result<Member, E> {
        Ok(Member::Text(text.to_owned()))
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<Member, E> {
        let too_large = |_| E::custom(format_args!("the token id {id} is too large"));
        id.try_into().map(Member::Id).map_err(too_large)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Member, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Member::Ids)
    }
}

impl<'de> Deserialize<'de> for Member {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MemberVisitor)
    }
}

struct InputsVisitor;

impl<'de> Visitor<'de> for InputsVisitor {
    type Value = Inputs;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a text or a list of texts")
    }

    fn visit_str<E>(self, text: &str) -> Result<Inputs, E> {
        Ok(Inputs::Texts(vec![text.to_owned()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Inputs, A::Error> {
        let (mut texts, mut ids, mut lists) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(member) = list.next_element()? {
            match member {
                Member::Text(text) => texts.push(text),
                Member::Id(id) => ids.push(id),
                Member::Ids(list) => lists.push(list),
            }
            if texts.len() + lists.len() > MOST_TEXTS {
                let problem = format!("a request may have at most {MOST_TEXTS} texts");
                return Err(de::Error::custom(problem));
            }
            if ids.len() > MOST_IDS {
                let problem = format!("a text may have at most {MOST_IDS} token ids");
                return Err(de::Error::custom(problem));
            }
        }
        match (texts.is_empty(), ids.is_empty(), lists.is_empty()) {
            (_, true, true) => Ok(Inputs::Texts(texts)),
            (true, false, true) => Ok(Inputs::Ids(vec![ids])),
            (true, true, false) => Ok(Inputs::Ids(lists)),
            _ => Err(de::Error::custom("the list mixes texts and token ids")),
        }
    }
}

impl<'de> Deserialize<'de> for Inputs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(InputsVisitor)
    }
}
