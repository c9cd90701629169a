//! One stylesheet at work on one document.

use std::{cmp::Ordering, collections::HashMap, rc::Rc};

use wvm_types::limits;

use super::{
    Instruction, Naming, Sort, Stylesheet, Variable,
    evaluate::{Focus, Result, Value},
    tree::{Axis, Kind, Made, Name, Tree, text_of},
    xpath::Expr,
};

/// What a node that is made costs, besides its text.
const NODE_WORK: usize = 8;

type Given<'a> = [(&'a str, Value)];

pub(super) struct Run<'a> {
    pub sheet: &'a Stylesheet,
    pub tree: &'a Tree,
    table: &'a serde_json::Value,
    globals: HashMap<&'a str, Value>,
    locals: Vec<(&'a str, Value)>,
    pub indexes: HashMap<String, HashMap<Rc<str>, Vec<usize>>>,
    /// By a pattern's step and a parent.
    pub chosen: HashMap<(usize, usize), Vec<usize>>,
    work: usize,
    depth: usize,
}

impl<'a> Run<'a> {
    pub fn new(sheet: &'a Stylesheet, tree: &'a Tree, table: &'a serde_json::Value) -> Self {
        let (globals, locals, indexes, chosen) = Default::default();
        Self { sheet, tree, table, globals, locals, indexes, chosen, work: 0, depth: 0 }
    }

    pub fn all(mut self) -> Result<Vec<Made>> {
        let mut out = Vec::new();
        self.apply(Focus::on(0), ("", &[]), &mut out).map(|()| out)
    }

    /// A unit is one step, one node, or eight bytes of text.
    pub fn spend(&mut self, units: usize) -> Result<()> {
        self.work += units;
        if self.work > limits::XSLT_WORK {
            return Err(format!("the stylesheet went over its limit of {} steps", limits::XSLT_WORK));
        }
        Ok(())
    }

    pub fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth >= limits::XSLT_DEPTH {
            return Err(format!("the stylesheet went over {} instructions deep", limits::XSLT_DEPTH));
        }
        self.spend(1)?;
        self.depth += 1;
        (work(self), self.depth -= 1).0
    }

    pub fn variable(&mut self, name: &str) -> Result<Value> {
        if let Some(value) = self.locals.iter().rfind(|it| it.0 == name).map(|it| &it.1).or(self.globals.get(name)) {
            return Ok(value.clone());
        }
        let global =
            self.sheet.globals.iter().find(|it| it.name == name).ok_or("a variable is used before it is set")?;
        let value = match self.table.get(name).filter(|_| global.is_parameter) {
            Some(serde_json::Value::Bool(truth)) => Value::Truth(*truth),
            Some(serde_json::Value::Number(number)) => Value::Number(number.as_f64().unwrap_or_default()),
            Some(other) => Value::Text(other.as_str().map_or_else(|| other.to_string().into(), Rc::from)),
            None => {
                let outer = std::mem::take(&mut self.locals);
                (self.value(global, Focus::on(0))?, self.locals = outer).0
            }
        };
        self.globals.insert(&global.name, value.clone());
        Ok(value)
    }

    fn value(&mut self, variable: &'a Variable, focus: Focus) -> Result<Value> {
        match &variable.select {
            Some(select) => self.evaluate(select, focus),
            None if variable.body.is_empty() => Ok(Value::Text("".into())),
            None => {
                let before = self.work;
                Ok(Value::Fragment(self.make(&variable.body, focus)?.into(), self.work - before))
            }
        }
    }

    fn make(&mut self, body: &'a [Instruction], focus: Focus) -> Result<Vec<Made>> {
        let mut out = Vec::new();
        self.run((body, &[]), focus, &mut out).map(|()| out)
    }

    fn run(&mut self, (body, given): (&'a [Instruction], &Given<'a>), focus: Focus, out: &mut Vec<Made>) -> Result<()> {
        let count = self.locals.len();
        self.deeper(|run| body.iter().try_for_each(|instruction| run.perform((instruction, given), focus, out)))?;
        self.locals.truncate(count);
        Ok(())
    }

    fn perform(
        &mut self,
        (instruction, given): (&'a Instruction, &Given<'a>),
        focus: Focus,
        out: &mut Vec<Made>,
    ) -> Result<()> {
        match instruction {
            Instruction::Text(select) => {
                self.string(select, focus).and_then(|text| self.put(Made::Text(text.to_string()), out))
            }
            Instruction::Element(naming, body) => self.element((naming, body), focus, out),
            Instruction::Attribute(naming, body) => self.attribute((naming, body), focus, out),
            Instruction::Copy(body) => self.copy(focus.node, out, |run| run.make(body, focus)),
            Instruction::CopyOf(select) => self.copy_of(select, focus, out),
            Instruction::Variable(variable) => self.bind(variable, given, focus),
            Instruction::Choose(branches) => self.choose(branches, focus, out),
            Instruction::ForEach(select, sorts, body) => {
                self.select(select, sorts, focus)?.into_iter().try_for_each(|focus| self.run((body, &[]), focus, out))
            }
            Instruction::Apply { select, mode, sorts, with } => {
                let given = self.arguments(with, focus)?;
                self.select(select, sorts, focus)?
                    .into_iter()
                    .try_for_each(|focus| self.apply(focus, (mode, &given), out))
            }
            Instruction::Call(name, with) => {
                let template = self.sheet.templates.iter().position(|it| it.name.as_ref() == Some(name));
                let given = self.arguments(with, focus)?;
                self.template((template.ok_or("there is no such template")?, &given), focus, out)
            }
        }
    }

    fn put(&mut self, made: Made, out: &mut Vec<Made>) -> Result<()> {
        let size = match &made {
            Made::Text(text) if text.is_empty() => return Ok(()),
            Made::Attribute(name, _) if out.last().is_some_and(|last| !matches!(last, Made::Attribute(..))) => {
                return Err(format!("the attribute `{}` comes after its element's content", name.local));
            }
            Made::Text(text) => text.len(),
            Made::Attribute(name, text) => name.size() + text.len(),
            Made::Element(name, inner) if height(inner) < limits::XML_DEPTH => name.size(),
            Made::Element(..) => return Err(format!("the stylesheet nests elements over {} deep", limits::XML_DEPTH)),
        };
        out.push(made);
        self.spend(NODE_WORK + size / 8)
    }

    fn bind(&mut self, variable: &'a Variable, given: &Given<'a>, focus: Focus) -> Result<()> {
        let value = match given.iter().find(|(name, _)| variable.is_parameter && *name == variable.name) {
            Some((_, value)) => value.clone(),
            None => self.value(variable, focus)?,
        };
        self.locals.push((&variable.name, value));
        Ok(())
    }

    fn choose(&mut self, branches: &'a [(Expr, Vec<Instruction>)], focus: Focus, out: &mut Vec<Made>) -> Result<()> {
        for (test, body) in branches {
            if self.evaluate(test, focus)?.truth() {
                return self.run((body, &[]), focus, out);
            }
        }
        Ok(())
    }

    fn arguments(&mut self, with: &'a [Variable], focus: Focus) -> Result<Vec<(&'a str, Value)>> {
        with.iter().map(|it| Ok((it.name.as_str(), self.value(it, focus)?))).collect()
    }

    fn template(&mut self, (template, given): (usize, &Given<'a>), focus: Focus, out: &mut Vec<Made>) -> Result<()> {
        let outer = std::mem::take(&mut self.locals);
        (self.run((&self.sheet.templates[template].body, given), focus, out), self.locals = outer).0
    }

    /// A node that no rule matches passes its parameters on, as in libxslt.
    fn apply(&mut self, focus: Focus, (mode, given): (&str, &Given<'a>), out: &mut Vec<Made>) -> Result<()> {
        let outer = std::mem::take(&mut self.locals);
        for rule in self.sheet.rules.iter().filter(|rule| rule.mode == mode) {
            if self.matches(&rule.pattern, rule.pattern.steps.len(), focus.node)? {
                self.locals = outer;
                return self.template((rule.template, given), focus, out);
            }
        }
        self.locals = outer;
        self.put(Made::Text(self.tree.0[focus.node].text.clone()), out)?;
        let children = in_turn(&self.tree.along(Axis::Child, focus.node));
        self.deeper(|run| children.into_iter().try_for_each(|focus| run.apply(focus, (mode, given), out)))
    }

    fn select(&mut self, select: &Expr, sorts: &[Sort], focus: Focus) -> Result<Vec<Focus>> {
        let mut keyed = Vec::new();
        for focus in in_turn(&self.evaluate(select, focus)?.nodes()?) {
            self.spend(1 + 16 * sorts.len())?;
            keyed
                .push((focus.node, sorts.iter().map(|it| self.string(&it.select, focus)).collect::<Result<Vec<_>>>()?));
        }
        keyed.sort_by(|(_, a), (_, b)| {
            let mut orders = sorts.iter().zip(a.iter().zip(b)).map(|(sort, (a, b))| sort.order(a, b));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        Ok(in_turn(&Vec::from_iter(keyed.into_iter().map(|(node, _)| node))))
    }

    fn element(
        &mut self,
        (naming, body): (&Naming, &'a [Instruction]),
        focus: Focus,
        out: &mut Vec<Made>,
    ) -> Result<()> {
        let inner = self.make(body, focus)?;
        self.name(naming, true, focus).and_then(|name| self.put(Made::Element(name, inner), out))
    }

    fn attribute(
        &mut self,
        (naming, body): (&Naming, &'a [Instruction]),
        focus: Focus,
        out: &mut Vec<Made>,
    ) -> Result<()> {
        let text = text_of(&self.make(body, focus)?);
        self.name(naming, false, focus).and_then(|name| self.put(Made::Attribute(name, text), out))
    }

    fn name(&mut self, naming: &Naming, is_element: bool, focus: Focus) -> Result<Name> {
        let whole = self.string(&naming.name, focus)?;
        let (prefix, local) = whole.split_once(':').unwrap_or(("", &whole));
        let is_sound = |part: &str| part.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) && part != "xmlns";
        if local.is_empty() || !is_sound(prefix) || !is_sound(local) {
            return Err(format!("{whole:?} is no name in XML"));
        }
        let declared = naming.prefixes.iter().find(|(known, _)| known == prefix && (is_element || !prefix.is_empty()));
        let namespace = match (&naming.namespace, declared) {
            (Some(namespace), _) => self.string(namespace, focus)?.to_string(),
            (None, Some((_, uri))) => uri.clone(),
            (None, None) if prefix.is_empty() => String::new(),
            (None, None) => return Err(format!("the prefix of `{whole}` is not declared")),
        };
        Ok(Name { prefix: if namespace.is_empty() { "" } else { prefix }.into(), local: local.into(), namespace })
    }

    fn copy(
        &mut self,
        node: usize,
        out: &mut Vec<Made>,
        inner: impl FnOnce(&mut Self) -> Result<Vec<Made>>,
    ) -> Result<()> {
        let it = &self.tree.0[node];
        let made = match it.kind {
            Kind::Root => return inner(self).map(|all| out.extend(all)),
            Kind::Element => Made::Element(it.name.clone(), inner(self)?),
            Kind::Attribute => Made::Attribute(it.name.clone(), it.text.clone()),
            Kind::Text => Made::Text(it.text.clone()),
        };
        self.put(made, out)
    }

    fn copy_whole(&mut self, node: usize, out: &mut Vec<Made>) -> Result<()> {
        self.copy(node, out, |run| {
            let (mut inner, all) = (Vec::new(), [Axis::Attribute, Axis::Child].map(|axis| run.tree.along(axis, node)));
            all.concat().into_iter().try_for_each(|it| run.copy_whole(it, &mut inner)).map(|()| inner)
        })
    }

    fn copy_of(&mut self, select: &Expr, focus: Focus, out: &mut Vec<Made>) -> Result<()> {
        match self.evaluate(select, focus)? {
            Value::Nodes(nodes) => nodes.iter().try_for_each(|node| self.copy_whole(*node, out)),
            Value::Fragment(made, cost) => {
                self.spend(cost).and_then(|()| made.iter().try_for_each(|it| self.put(it.clone(), out)))
            }
            other => self.text(&other).and_then(|text| self.put(Made::Text(text.to_string()), out)),
        }
    }
}

fn height(made: &[Made]) -> u32 {
    made.iter().map(|it| if let Made::Element(_, inner) = it { 1 + height(inner) } else { 0 }).max().unwrap_or(0)
}

fn in_turn(nodes: &[usize]) -> Vec<Focus> {
    (1..).zip(nodes).map(|(position, node)| Focus { position, size: nodes.len(), ..Focus::on(*node) }).collect()
}

impl Sort {
    /// What is no number comes before all that is.
    fn order(&self, a: &str, b: &str) -> Ordering {
        let number = |text| Some(super::evaluate::number_of(text)).filter(|it| !it.is_nan());
        let order =
            if self.is_numeric { number(a).partial_cmp(&number(b)).unwrap_or(Ordering::Equal) } else { a.cmp(b) };
        if self.is_descending { order.reverse() } else { order }
    }
}
