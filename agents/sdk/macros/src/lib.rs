//! The `#[wvm::junction]` attribute.

use proc_macro::TokenStream;
use quote::quote;
use syn::{Error, ItemFn, LitByteStr, ext::IdentExt as _, parse::Nothing, parse_macro_input};

/// Makes a function a junction, which a step names as `run = "#name"`.
///
/// It takes `&mut Context` and, if the step has a `with`, arguments that implement `Deserialize`.
/// It returns a `wvm::Result` of anything that implements `Serialize`.
#[proc_macro_attribute]
pub fn junction(attributes: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(attributes as Nothing);
    let function = parse_macro_input!(item as ItemFn);
    let (signature, ident) = (&function.sig, &function.sig.ident);
    let call = match signature.inputs.len() {
        1 if signature.asyncness.is_none() => quote!(|context, ::wvm::NoArgs {}| #ident(context)),
        2 if signature.asyncness.is_none() => quote!(#ident),
        _ => {
            let why =
                "a junction is `fn(ctx: &mut Context) -> Result<T>` or `fn(ctx: &mut Context, args: A) -> Result<T>`";
            return Error::new_spanned(signature, why).into_compile_error().into();
        }
    };
    let name = ident.unraw().to_string();
    let (length, line) = (name.len() + 1, LitByteStr::new(format!("{name}\n").as_bytes(), ident.span()));
    quote! {
        #function

        const _: () = {
            #[cfg(target_arch = "wasm32")]
            #[unsafe(link_section = "wvm-junctions")]
            static NAME: [u8; #length] = *#line;

            extern "C" fn register() {
                ::wvm::__private::register(#name, |context, args| ::wvm::__private::invoke(context, args, #call));
            }

            #[used]
            #[cfg_attr(target_arch = "wasm32", unsafe(link_section = ".init_array"))]
            static CONSTRUCTOR: extern "C" fn() = register;
        };
    }
    .into()
}
