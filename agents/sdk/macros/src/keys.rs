//! The arguments of an attribute, which are written as the keys of a TOML table are.

use quote::{ToTokens, quote};
use syn::{
    Attribute, Expr, ExprLit, Ident, Lit, Meta, Result, Token, braced, bracketed,
    ext::IdentExt as _,
    parse::{Parse, ParseStream},
    punctuated::Punctuated,
    token::{Brace, Bracket},
};

/// `key = value, ...`. Its tokens are an object for `wvm::json!`.
#[derive(Default)]
pub struct Keys(Vec<Key>);

struct Key {
    name: String,
    value: Value,
}

enum Value {
    Table(Keys),
    List(Vec<Value>),
    /// A literal, or any other expression, such as the name of a constant.
    Other(Box<Expr>),
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the first paragraph of an item's documentation its `description`, unless it has one.
    pub fn describe(&mut self, attributes: &[Attribute]) {
        let lines = attributes.iter().filter_map(|attribute| match &attribute.meta {
            Meta::NameValue(pair) if pair.path.is_ident("doc") => match &pair.value {
                Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value().trim().to_owned()),
                _ => None,
            },
            _ => None,
        });
        let text = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join(" ");
        if !text.is_empty() && self.0.iter().all(|key| key.name != "description") {
            self.0.push(Key { name: "description".into(), value: Value::Other(syn::parse_quote!(#text)) });
        }
    }
}

impl Parse for Keys {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut keys = Vec::<Key>::new();
        while !input.is_empty() {
            let ident = Ident::parse_any(input)?;
            let name = ident.unraw().to_string();
            if keys.iter().any(|key| key.name == name) {
                return Err(syn::Error::new(ident.span(), format!("`{name}` is given twice")));
            }
            // A key alone, such as `idempotent`, is true.
            let value = match input.parse::<Option<Token![=]>>()? {
                Some(_) => input.parse()?,
                None => Value::Other(syn::parse_quote!(true)),
            };
            keys.push(Key { name, value });
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(Self(keys))
    }
}

impl Parse for Value {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let inside;
        if input.peek(Brace) {
            braced!(inside in input);
            inside.parse().map(Self::Table)
        } else if input.peek(Bracket) {
            bracketed!(inside in input);
            Ok(Self::List(Punctuated::<Self, Token![,]>::parse_terminated(&inside)?.into_iter().collect()))
        } else {
            input.parse().map(Self::Other)
        }
    }
}

impl ToTokens for Keys {
    fn to_tokens(&self, tokens: &mut proc_macro2::TokenStream) {
        let fields = self.0.iter().map(|Key { name, value }| quote!(#name: #value));
        tokens.extend(quote!({ #(#fields),* }));
    }
}

impl ToTokens for Value {
    fn to_tokens(&self, tokens: &mut proc_macro2::TokenStream) {
        tokens.extend(match self {
            Self::Table(keys) => quote!(#keys),
            Self::List(items) => quote!([#(#items),*]),
            Self::Other(expression) => quote!(#expression),
        });
    }
}
