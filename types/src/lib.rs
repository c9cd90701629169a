//! The shared vocabulary. Input is parsed once, at the edge, into these types.

pub mod limits;
pub mod text;

mod capability;
mod costs;
mod digest;
mod edit;
mod entry;
mod event;
mod identity;
mod incarnation;
mod name;
mod name_pattern;
mod outcome;
mod pattern;
mod portion;
mod query;
mod revocations;
mod selector;
mod several;
mod short;
mod signed;
mod source;
mod time;

pub use capability::{Capability, CapabilityPattern, Effect, Fault};
pub use costs::Costs;
pub use digest::{Digest, RunId};
pub use edit::Edit;
pub use entry::{Entry, Found, Sort};
pub use event::Event;
pub use identity::{ADMIN_ROLE, Identity, Kind, Power};
pub use incarnation::Incarnation;
pub use name::Name;
pub use name_pattern::NamePattern;
pub use outcome::Outcome;
pub use pattern::Pattern;
pub use portion::Portion;
pub use query::{Attributes, Export, Level, Path, Query};
pub use revocations::Revocations;
pub use selector::{Labels, Selector, Term};
pub use several::Several;
pub use short::Short;
pub use signed::{Blob, Document, Signed, Signer, Trust, TrustError};
pub use source::{Diagnostics, Problems, Source};
pub use time::{ClockStep, Rate, Span, Time};

/// A JSON object.
pub type Object = serde_json::Map<String, serde_json::Value>;

#[doc(hidden)]
pub use {schemars as __schemars, serde as __serde};

/// Gives a type this JSON Schema.
#[macro_export]
macro_rules! described_as {
    ($type:ty, $schema:tt) => {
        impl $crate::__schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut $crate::__schemars::SchemaGenerator) -> $crate::__schemars::Schema {
                $crate::__schemars::json_schema!($schema)
            }
        }
    };
}

/// Serialises a type as its `Display` text and parses it back with `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty, $expecting:literal) => {
        $crate::described_as!($type, {"type": "string", "description": $expecting});

        impl $crate::__serde::Serialize for $type {
            fn serialize<S: $crate::__serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> $crate::__serde::Deserialize<'de> for $type {
            fn deserialize<D: $crate::__serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Text;
                impl $crate::__serde::de::Visitor<'_> for Text {
                    type Value = $type;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str($expecting)
                    }

                    fn visit_str<E: $crate::__serde::de::Error>(self, text: &str) -> Result<$type, E> {
                        text.parse().map_err(E::custom)
                    }
                }
                deserializer.deserialize_str(Text)
            }
        }
    };
}

/// The JSON of one of our own types.
pub fn to_json<T: serde::Serialize + ?Sized>(value: &T) -> Vec<u8> {
    serde_json::to_vec(value).expect("our types have string keys and no failing serialisers")
}

/// Whether a value is its type's default, for `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
