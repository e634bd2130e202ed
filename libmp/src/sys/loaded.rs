//! The program and the libraries that are loaded, as their dynamic sections describe them.

use std::ffi::{CStr, c_int, c_void};

use elf::abi::{DT_GNU_HASH, DT_HASH, DT_NEEDED, DT_NULL, DT_SONAME, DT_STRTAB, DT_SYMTAB};
use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::file::Class::ELF64;
use elf::hash::{GnuHashTable, SysVHashTable};
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;

/// It stays loaded while this is borrowed, since the loader's list is locked.
pub struct Object<'a> {
    path: &'a CStr,
    base: u64,
    segments: &'a [libc::Elf64_Phdr],
}

impl<'a> Object<'a> {
    pub fn name(&self) -> String {
        match self.path.is_empty() {
            true => std::env::current_exe().unwrap_or_default().display().to_string(),
            false => self.path.to_string_lossy().into_owned(),
        }
    }

    /// The bytes from `address` to the end of the readable segment that it is in.
    fn bytes_from(&self, address: u64) -> Option<&'a [u8]> {
        let is_readable = |segment: &&libc::Elf64_Phdr| {
            segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_R != 0
        };
        let end = self.segments.iter().filter(is_readable).find_map(|segment| {
            let start = self.base.wrapping_add(segment.p_vaddr);
            (start..start + segment.p_memsz).contains(&address).then_some(start + segment.p_memsz)
        })?;
        // SAFETY: the loader has mapped the segment, and the tables that are read from it do not change.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, (end - address) as usize) })
    }

    fn is_this_library(&self) -> bool {
        self.bytes_from(address_of as *const () as u64).is_some()
    }

    fn values(&self, tag: i64) -> impl Iterator<Item = u64> {
        let segment = self.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC);
        let bytes = segment.and_then(|one| self.bytes_from(self.base.wrapping_add(one.p_vaddr)));
        let entries = DynamicTable::new(LittleEndian, ELF64, bytes.unwrap_or_default()).into_iter();
        let entries = entries.take_while(|entry| entry.d_tag != DT_NULL);
        entries.filter(move |entry| entry.d_tag == tag).map(|entry| entry.d_val())
    }

    /// The loader adds the base to the addresses in a dynamic section, unless that is read-only.
    fn table(&self, tag: i64) -> Option<&'a [u8]> {
        let address = self.values(tag).next()?;
        self.bytes_from(address).or_else(|| self.bytes_from(self.base.wrapping_add(address)))
    }

    fn strings(&self) -> StringTable<'a> {
        StringTable::new(self.table(DT_STRTAB).unwrap_or_default())
    }

    fn names(&self, tag: i64) -> impl Iterator<Item = &'a str> {
        let strings = self.strings();
        self.values(tag).filter_map(move |offset| strings.get(offset as usize).ok())
    }

    pub fn soname(&self) -> Option<&'a str> {
        self.names(DT_SONAME).next()
    }

    /// The libraries that it asks for.
    pub fn needed(&self) -> impl Iterator<Item = &'a str> {
        self.names(DT_NEEDED)
    }

    /// Where this very object defines the symbol. `dlsym` would look in its libraries too.
    pub fn address_of(&self, name: &str) -> Option<usize> {
        let symbols = SymbolTable::new(LittleEndian, ELF64, self.table(DT_SYMTAB)?);
        let (name, strings) = (name.as_bytes(), self.strings());
        let found = match self.table(DT_GNU_HASH) {
            Some(table) => {
                GnuHashTable::new(LittleEndian, ELF64, table).ok()?.find(name, &symbols, &strings)
            }
            None => SysVHashTable::new(LittleEndian, ELF64, self.table(DT_HASH)?)
                .ok()?
                .find(name, &symbols, &strings),
        };
        let (_, symbol) = found.ok()?.filter(|(_, symbol)| !symbol.is_undefined())?;
        Some(self.base.wrapping_add(symbol.st_value) as usize)
    }
}

/// The first answer, with the objects in the order of their loading.
pub fn find<T>(mut ask: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Object) -> bool;
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object, and passes on the pointer that it was given.
        unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let path = CStr::from_ptr(info.dlpi_name);
            (*visit.cast::<Visit>())(&Object { path, base: info.dlpi_addr, segments }).into()
        }
    }
    let mut found = None;
    let mut visit: Visit = &mut |object| {
        found = ask(object);
        found.is_some()
    };
    // SAFETY: `each` takes what it is given for a `Visit`.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
    found
}

/// What the loader goes by when it looks for one symbol.
pub struct Described {
    /// Those by which others may ask for it.
    pub names: Vec<String>,
    pub needed: Vec<String>,
    /// Its own definition, if this library's comes before it.
    pub hidden: Option<usize>,
    pub has_caller: bool,
}

/// The program is first. `caller` is an address in some object's code.
pub fn describe_all(symbol: &str, caller: usize) -> Vec<Described> {
    let (mut all, mut is_later) = (Vec::new(), false);
    find(|object| {
        let path = object.path.to_string_lossy();
        let names = [Some(&*path), path.rsplit('/').next(), object.soname()];
        all.push(Described {
            names: names.into_iter().flatten().map(Into::into).collect(),
            needed: object.needed().map(Into::into).collect(),
            hidden: object.address_of(symbol).filter(|_| is_later),
            has_caller: object.bytes_from(caller as u64).is_some(),
        });
        is_later |= object.is_this_library();
        None::<()>
    });
    all
}

/// As [`find`], among the objects that were loaded after this library, and whose symbols ours may hide.
pub fn find_later<T>(mut ask: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    let mut is_later = false;
    find(|object| {
        let answer = is_later.then(|| ask(object));
        is_later |= object.is_this_library();
        answer?
    })
}

/// The address that the program has for a symbol, or zero. It may have its own copy of a variable.
pub fn address_of(name: &CStr) -> usize {
    // SAFETY: the name ends in zero.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) as usize }
}

/// # Safety
/// A variable of this name, if there is one, is a pointer that may be written.
pub unsafe fn set_pointer(name: &CStr, value: usize) {
    // SAFETY: as the caller has promised.
    if let Some(variable) = unsafe { (address_of(name) as *mut usize).as_mut() } {
        *variable = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libc_is_found_with_its_needs_and_its_own_symbols() {
        let described = find_later(|object| {
            let own =
                ["getppid", "cmde_nothing", "__tls_get_addr"].map(|name| object.address_of(name));
            let needs_the_loader = object.needed().any(|name| name.starts_with("ld-linux"));
            (object.soname() == Some("libc.so.6")).then_some((own, needs_the_loader))
        });
        assert_eq!(described, Some(([Some(address_of(c"getppid")), None, None], true)));
    }
}
