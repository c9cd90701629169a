//! The functions of XPath and XSLT.

use std::{collections::HashMap, rc::Rc};

use wvm_types::text::join;

use super::{
    evaluate::{Focus, Result, Value, number_of},
    run::Run,
    xpath::Expr,
};
use crate::xml::SPACE;

/// With the fewest and the most arguments that they take.
const FUNCTIONS: [(&str, usize, usize); 7] = [
    ("last position true false current", 0, 0),
    ("local-name namespace-uri name string string-length normalize-space number generate-id", 0, 1),
    ("count not boolean sum floor ceiling round", 1, 1),
    ("starts-with contains substring-before substring-after key", 2, 2),
    ("substring", 2, 3),
    ("translate", 3, 3),
    ("concat", 2, usize::MAX),
];

pub(super) fn check(name: &str, count: usize) -> Result<&'static str> {
    let found = FUNCTIONS
        .iter()
        .find_map(|(names, least, most)| Some((names.split(' ').find(|it| *it == name)?, *least..=*most)));
    let (name, counts) = found.ok_or_else(|| format!("the function {name}() is not supported"))?;
    counts.contains(&count).then_some(name).ok_or_else(|| format!("{name}() does not take {count} arguments"))
}

fn round(number: f64) -> f64 {
    (number + 0.5).floor()
}

impl Run<'_> {
    pub fn call(&mut self, name: &str, arguments: &[Expr], focus: Focus) -> Result<Value> {
        let mut values = arguments.iter().map(|it| self.evaluate(it, focus)).collect::<Result<Vec<_>>>()?;
        values.extend(values.is_empty().then(|| Value::ordered(vec![focus.node])));
        self.apply_function(name, values, focus)
    }

    #[inline(never)]
    fn apply_function(&mut self, name: &str, values: Vec<Value>, focus: Focus) -> Result<Value> {
        let first = values[0].clone();
        Ok(match name {
            "last" => Value::Number(focus.size as f64),
            "position" => Value::Number(focus.position as f64),
            "true" | "false" => Value::Truth(name == "true"),
            "not" | "boolean" => Value::Truth(first.truth() == (name == "boolean")),
            "current" => Value::ordered(vec![focus.current]),
            "count" => Value::Number(first.nodes()?.len() as f64),
            "sum" => Value::Number(
                first.nodes()?.iter().map(|it| Ok(number_of(&self.text_of_node(*it)?))).sum::<Result<_>>()?,
            ),
            "number" => Value::Number(self.number(&first)?),
            "floor" => Value::Number(self.number(&first)?.floor()),
            "ceiling" => Value::Number(self.number(&first)?.ceil()),
            "round" => Value::Number(round(self.number(&first)?)),
            "key" => return self.text(&first).and_then(|key| self.look_up(&key, &values[1])),
            "local-name" | "namespace-uri" | "name" | "generate-id" => {
                let part = |node: &usize| match name {
                    "local-name" => self.tree.0[*node].name.local.clone(),
                    "namespace-uri" => self.tree.0[*node].name.namespace.clone(),
                    "name" => self.tree.0[*node].name.whole(),
                    _ => format!("id{node}"),
                };
                Value::Text(first.nodes()?.first().map(part).unwrap_or_default().into())
            }
            "substring" => {
                let from = round(self.number(&values[1])?);
                let to = values
                    .get(2)
                    .map(|it| self.number(it))
                    .transpose()?
                    .map_or(f64::INFINITY, |length| from + round(length));
                let text = self.text(&first)?;
                Value::Text(
                    String::from_iter(
                        (1..).zip(text.chars()).filter(|(at, _)| (from..to).contains(&f64::from(*at))).map(|it| it.1),
                    )
                    .into(),
                )
            }
            _ => on_texts(name, &values.iter().map(|it| self.text(it)).collect::<Result<Vec<_>>>()?),
        })
    }

    fn look_up(&mut self, key: &str, wanted: &Value) -> Result<Value> {
        if !self.indexes.contains_key(key) {
            let index = self.index(key)?;
            self.indexes.insert(key.into(), index);
        }
        let mut found = Vec::new();
        for text in self.texts(wanted)? {
            found.extend(self.indexes[key].get(&text).into_iter().flatten());
            self.spend(found.len())?;
        }
        Ok(Value::ordered(found))
    }

    fn texts(&mut self, value: &Value) -> Result<Vec<Rc<str>>> {
        match value {
            Value::Nodes(nodes) => nodes.iter().map(|node| self.text_of_node(*node)).collect(),
            other => Ok(vec![self.text(other)?]),
        }
    }

    fn index(&mut self, name: &str) -> Result<HashMap<Rc<str>, Vec<usize>>> {
        let (keys, mut index) =
            (Vec::from_iter(self.sheet.keys.iter().filter(|it| it.name == name)), HashMap::<_, Vec<_>>::new());
        if keys.is_empty() {
            return Err(format!("there is no key `{name}`"));
        }
        for (key, pattern) in keys.iter().flat_map(|key| key.patterns.iter().map(move |it| (key, it))) {
            for node in 0..self.tree.0.len() {
                if self.matches(pattern, pattern.steps.len(), node)? {
                    let value = self.evaluate(&key.value, Focus::on(node))?;
                    self.texts(&value)?.into_iter().for_each(|text| index.entry(text).or_default().push(node));
                }
            }
        }
        Ok(index)
    }
}

fn on_texts(name: &str, texts: &[Rc<str>]) -> Value {
    let (first, second) = (&*texts[0], texts.get(1).map_or("", |it| it));
    let text = match name {
        "starts-with" => return Value::Truth(first.starts_with(second)),
        "contains" => return Value::Truth(first.contains(second)),
        "string-length" => return Value::Number(first.chars().count() as f64),
        "substring-before" => first.split_once(second).unwrap_or_default().0.into(),
        "substring-after" => first.split_once(second).unwrap_or_default().1.into(),
        "normalize-space" => join(first.split(SPACE).filter(|word| !word.is_empty()), " "),
        "translate" => {
            let (mut to, mut table) = (texts[2].chars(), HashMap::new());
            second.chars().for_each(|from| _ = table.entry(from).or_insert(to.next()));
            first.chars().filter_map(|c| table.get(&c).copied().unwrap_or(Some(c))).collect()
        }
        _ => texts.concat(),
    };
    Value::Text(text.into())
}
