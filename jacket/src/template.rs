//! `${ }` templates. A template is expanded once, and what it yields is data ever after.

use serde_json::Value;

use crate::{Expression, Scope, Vocabulary};

#[derive(Clone, Debug)]
enum Piece<E = Expression> {
    Literal(String),
    Expression(E),
}

/// A string with expressions in it.
#[derive(Clone, Debug)]
pub struct Text(Vec<Piece>);

impl Text {
    pub fn parse(text: &str, known: &Vocabulary) -> Result<Self, String> {
        let piece = |piece| match piece {
            Piece::Literal(text) => Ok(Piece::Literal(text)),
            Piece::Expression(source) => Expression::parse(source, known).map(Piece::Expression),
        };
        split(text)?.into_iter().map(piece).collect::<Result<_, _>>().map(Self)
    }

    /// The source of each expression in a text.
    pub fn sources(text: &str) -> impl Iterator<Item = &str> {
        let pieces = split(text).unwrap_or_default().into_iter();
        pieces.filter_map(|piece| if let Piece::Expression(source) = piece { Some(source) } else { None })
    }

    /// Expands it, with `fill` turning the value of each expression into text.
    pub fn expand_with(
        &self,
        scope: &Scope<'_>,
        fill: impl Fn(String) -> Result<String, String>,
    ) -> Result<String, String> {
        let piece = |piece: &Piece| match piece {
            Piece::Literal(text) => Ok(text.clone()),
            Piece::Expression(expression) => match expression.evaluate(scope)? {
                Value::String(text) => fill(text),
                other => fill(other.to_string()),
            },
        };
        self.0.iter().map(piece).collect()
    }

    /// The text with `placeholder` for each expression, for checking its shape.
    pub fn outline(&self, placeholder: &str) -> String {
        self.0.iter().map(|piece| if let Piece::Literal(text) = piece { text } else { placeholder }).collect()
    }

    /// Whether it reads this path, or something beneath it.
    pub fn reads(&self, prefix: &[&str]) -> bool {
        self.expressions().any(|expression| expression.reads(prefix))
    }

    fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.0.iter().filter_map(|piece| if let Piece::Expression(inner) = piece { Some(inner) } else { None })
    }
}

fn split(mut rest: &str) -> Result<Vec<Piece<&str>>, String> {
    let (mut pieces, mut literal) = (Vec::new(), String::new());
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            literal.extend([before, "${"]);
            rest = after;
            continue;
        }
        literal += before;
        pieces.extend((!literal.is_empty()).then(|| Piece::Literal(std::mem::take(&mut literal))));
        let end = closing_brace(after).ok_or("a `${` is never closed: add `}`, or write `$${` for the text itself")?;
        pieces.push(Piece::Expression(&after[..end]));
        rest = &after[end + 1..];
    }
    literal += rest;
    pieces.extend((!literal.is_empty()).then_some(Piece::Literal(literal)));
    Ok(pieces)
}

/// The offset of the `}` that ends an expression, past its own maps and strings.
fn closing_brace(source: &str) -> Option<usize> {
    let (mut depth, mut quote, mut escaped) = (0_usize, None, false);
    for (offset, c) in source.char_indices() {
        match (quote, c) {
            _ if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(open), _) if open == c => quote = None,
            (None, '"' | '\'') => quote = Some(c),
            (None, '{') => depth += 1,
            (None, '}') if depth == 0 => return Some(offset),
            (None, '}') => depth -= 1,
            _ => {}
        }
    }
    None
}

/// A JSON value with templates in its strings.
#[derive(Clone, Debug)]
pub enum Template {
    Constant(Value),
    Text(Text),
    List(Vec<Template>),
    Table(Vec<(String, Template)>),
}

impl Template {
    pub fn parse(value: &Value, known: &Vocabulary) -> Result<Self, String> {
        Ok(match value {
            Value::String(text) => Self::Text(Text::parse(text, known)?),
            Value::Array(items) => {
                Self::List(items.iter().map(|item| Self::parse(item, known)).collect::<Result<_, _>>()?)
            }
            // This is how a TOML date reaches JSON.
            Value::Object(fields) if let Some(date) = fields.get("$__toml_private_datetime") => {
                Self::Constant(date.clone())
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, &Value)| Ok((key.clone(), Self::parse(value, known)?));
                Self::Table(fields.iter().map(field).collect::<Result<_, String>>()?)
            }
            constant => Self::Constant(constant.clone()),
        })
    }

    pub fn expand(&self, scope: &Scope<'_>) -> Result<Value, String> {
        match self {
            Self::Constant(value) => Ok(value.clone()),
            Self::Text(Text(pieces)) if let [Piece::Expression(lone)] = pieces.as_slice() => lone.evaluate(scope),
            Self::Text(text) => text.expand_with(scope, Ok).map(Value::String),
            Self::List(items) => items.iter().map(|item| item.expand(scope)).collect(),
            Self::Table(fields) => fields.iter().map(|(key, field)| Ok((key.clone(), field.expand(scope)?))).collect(),
        }
    }

    /// Whether it reads this variable.
    pub fn reads(&self, variable: &str) -> bool {
        self.reads_path(&[variable])
    }

    pub fn reads_path(&self, prefix: &[&str]) -> bool {
        self.any(&|expression| expression.reads(prefix))
    }

    /// Whether it reads no variable but these.
    pub fn reads_only(&self, variables: &[&str]) -> bool {
        let foreign = |path: &[String]| path.first().is_some_and(|root| !variables.contains(&root.as_str()));
        !self.any(&|expression| expression.paths().any(foreign))
    }

    pub fn is_repeatable(&self) -> bool {
        !self.any(&|expression| !expression.is_repeatable())
    }

    fn any(&self, test: &dyn Fn(&Expression) -> bool) -> bool {
        match self {
            Self::Constant(_) => false,
            Self::Text(text) => text.expressions().any(test),
            Self::List(items) => items.iter().any(|item| item.any(test)),
            Self::Table(fields) => fields.iter().any(|(_, field)| field.any(test)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use wvm_types::Time;

    use super::*;

    fn expand(template: Value) -> Result<Value, String> {
        let params = json!({"n": 3, "sly": "${ params.n }"});
        Template::parse(&template, &Vocabulary::default().with(&["params"]))?
            .expand(&Scope::at(Time::default()).with("params", &params))
    }

    #[test]
    fn a_lone_expression_keeps_its_type() {
        let expanded = expand(json!({"a": "${ params.n }", "b": ["n=${params.n}!", true, ""]}));
        assert_eq!(expanded, Ok(json!({"a": 3, "b": ["n=3!", true, ""]})));
    }

    #[test]
    fn a_value_is_never_expanded_again() {
        assert_eq!(expand(json!("<${ params.sly }>")), Ok(json!("<${ params.n }>")));
    }

    #[test]
    fn braces_can_be_escaped_quoted_and_nested() {
        assert_eq!(expand(json!("$${HOME} ${ {'}': 1}['}'] }")), Ok(json!("${HOME} 1")));
        assert!(expand(json!("${ params.n")).unwrap_err().contains("never closed"));
    }
}
