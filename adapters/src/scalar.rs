//! An argument that is text, where a template may well have given a number.

use serde::Deserialize;
use serde_json::Value;
use wvm_types::text::clip;

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Scalar(pub String);

wvm_types::described_as!(Scalar, {"type": ["string", "number", "boolean"]});

impl TryFrom<Value> for Scalar {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::String(text) => Ok(Self(text)),
            Value::Number(_) | Value::Bool(_) => Ok(Self(value.to_string())),
            _ => Err(format!("{} is not text or a number", clip(&value.to_string(), 80))),
        }
    }
}
