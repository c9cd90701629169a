//! The attributes that make functions junctions, probes and programs.

mod keys;

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Data, DataStruct, DeriveInput, Error, Fields, Ident, ItemFn, LitByteStr, Result, ext::IdentExt as _,
    parse::Nothing, parse_macro_input,
};

use crate::keys::Keys;

/// Makes a function a junction, which a manifest names as `run = "#name"` and a route function by the function itself.
///
/// It takes `&mut Context` and, if the step has arguments, a value that implements `Deserialize`.
/// It returns a `wvm::Result` of anything that implements `Serialize`.
///
/// In a program, the attribute has the junction's `within` and `needs`, and the keys of its jacket.
#[proc_macro_attribute]
pub fn junction(attributes: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let keys = parse_macro_input!(attributes as Keys);
    let function = parse_macro_input!(item as ItemFn);
    let ident = &function.sig.ident;
    let declaration = declaration(ident, &keys);
    let marker = (!keys.is_empty()).then(|| note("wvm-declares", "junction"));
    let declare = constructor(&quote!(::wvm::__private::declare(&#ident, #declaration)));
    let entry = entry(&function).unwrap_or_else(Error::into_compile_error);
    quote!(#function #entry #marker #declare).into()
}

/// Makes a function a junction that is no step of the crate's program, such as a gauge's probe or operator.
#[proc_macro_attribute]
pub fn probe(attributes: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    parse_macro_input!(attributes as Nothing);
    let function = parse_macro_input!(item as ItemFn);
    let entry = entry(&function).unwrap_or_else(Error::into_compile_error);
    quote!(#function #entry).into()
}

/// Makes a function the route of a program, so that the crate needs no manifest.
///
/// It takes `&Route` and, if the worklet has parameters, a struct that derives `Params` and `Deserialize`.
/// The attribute has the keys from the top of a manifest, such as `expires`, `lock` and `witnesses`, and `children`.
#[proc_macro_attribute]
pub fn worklet(attributes: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let mut keys = parse_macro_input!(attributes as Keys);
    let function = parse_macro_input!(item as ItemFn);
    keys.describe(&function.attrs);
    let (signature, ident) = (&function.sig, &function.sig.ident);
    let call = match signature.inputs.len() {
        1 if signature.asyncness.is_none() => quote!(|route, ::wvm::NoArgs {}| #ident(route)),
        2 if signature.asyncness.is_none() => quote!(|route, params| #ident(route, params)),
        _ => {
            let why = "a route is `fn(route: &Route) -> Result<T>` or `fn(route: &Route, params: P) -> Result<T>`";
            return Error::new_spanned(signature, why).into_compile_error().into();
        }
    };
    let declaration = declaration(ident, &keys);
    let marker = note("wvm-declares", "program");
    let register = constructor(&quote!(::wvm::__private::register_program(#declaration, #call)));
    quote!(#function #marker #register).into()
}

/// Makes the fields of a struct the parameters of a worklet, or the answers that an approval asks for.
///
/// `#[param(...)]` on a field has its `default` and its bounds, and the field's documentation is its description.
#[proc_macro_derive(Params, attributes(param))]
pub fn derive_params(item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    params(&parse_macro_input!(item as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

fn params(item: &DeriveInput) -> Result<TokenStream> {
    let Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) = &item.data else {
        return Err(Error::new_spanned(item, "parameters are the named fields of a struct"));
    };
    let mut declarations = Vec::new();
    for (field, name) in fields.named.iter().filter_map(|field| Some((field, field.ident.as_ref()?))) {
        let attribute = field.attrs.iter().find(|attribute| attribute.path().is_ident("param"));
        let mut keys: Keys = attribute.map(|attribute| attribute.parse_args()).transpose()?.unwrap_or_default();
        keys.describe(&field.attrs);
        let (declaration, kind) = (declaration(name, &keys), &field.ty);
        declarations.push(quote!(#declaration.of_type::<#kind>()));
    }
    let name = &item.ident;
    Ok(quote! {
        impl ::wvm::Params for #name {
            fn declarations() -> ::std::vec::Vec<::wvm::Value> {
                ::std::vec![#(#declarations),*]
            }
        }
    })
}

/// What an attribute says of an item, with the item's place in its file.
fn declaration(ident: &Ident, keys: &Keys) -> TokenStream {
    let name = ident.unraw().to_string();
    let place = quote_spanned!(ident.span()=> ::core::concat!(::core::file!(), ":", ::core::line!()));
    quote!(::wvm::__private::Declaration { name: #name, place: #place, keys: || ::wvm::json!(#keys) })
}

/// Lets the host call a junction by its name.
fn entry(function: &ItemFn) -> Result<TokenStream> {
    let (signature, ident) = (&function.sig, &function.sig.ident);
    let call = match signature.inputs.len() {
        1 if signature.asyncness.is_none() => quote!(|context, ::wvm::NoArgs {}| #ident(context)),
        2 if signature.asyncness.is_none() => quote!(#ident),
        _ => {
            let why =
                "a junction is `fn(ctx: &mut Context) -> Result<T>` or `fn(ctx: &mut Context, args: A) -> Result<T>`";
            return Err(Error::new_spanned(signature, why));
        }
    };
    let name = ident.unraw().to_string();
    let listed = note("wvm-junctions", &name);
    let register = constructor(&quote! {
        ::wvm::__private::register(#name, |context, args| ::wvm::__private::invoke(context, args, #call))
    });
    Ok(quote!(#listed #register))
}

/// Adds a line to a custom section of the module.
fn note(section: &str, line: &str) -> TokenStream {
    let length = line.len() + 1;
    let line = LitByteStr::new(format!("{line}\n").as_bytes(), proc_macro2::Span::call_site());
    quote! {
        const _: () = {
            #[cfg(target_arch = "wasm32")]
            #[unsafe(link_section = #section)]
            static NOTE: [u8; #length] = *#line;
        };
    }
}

/// Evaluates an expression before the host's call does anything, or before the crate's own tests start.
fn constructor(expression: &TokenStream) -> TokenStream {
    quote! {
        const _: () = {
            extern "C" fn __wvm_construct() {
                #expression;
            }

            #[used]
            #[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
            #[cfg_attr(windows, unsafe(link_section = ".CRT$XCU"))]
            #[cfg_attr(not(any(target_vendor = "apple", windows)), unsafe(link_section = ".init_array"))]
            static CONSTRUCTOR: extern "C" fn() = __wvm_construct;
        };
    }
}
