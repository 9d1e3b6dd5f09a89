/* Redirecting calls that PyTorch makes through the dynamic linker's tables. */
#include "compat/import_slots.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

namespace pageweave {
namespace {

struct Search {
    const char *library, *symbol;
    void *replacement;
    size_t changed;
};

/* The loader relocates these addresses in place on most machines, but not on all. */
template <typename T> const T *dynamic_table(const dl_phdr_info &object, ElfW(Addr) address) {
    return reinterpret_cast<const T *>(address < object.dlpi_addr ? address + object.dlpi_addr
                                                                  : address);
}

void redirect_in(const dl_phdr_info &object, const ElfW(Dyn) * dynamic, Search &search) {
    ElfW(Addr) value[DT_NUM] = {};
    for (; dynamic->d_tag != DT_NULL; dynamic++)
        if (dynamic->d_tag > 0 && dynamic->d_tag < DT_NUM)
            value[dynamic->d_tag] = dynamic->d_un.d_ptr;
    const auto *symbols = dynamic_table<ElfW(Sym)>(object, value[DT_SYMTAB]);
    const auto *names = dynamic_table<char>(object, value[DT_STRTAB]);

    const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (const auto &table : tables) {
        const auto *entry = dynamic_table<ElfW(Rela)>(object, value[table[0]]);
        for (const auto *end = entry + value[table[1]] / sizeof *entry; entry < end; entry++) {
            size_t index = ELF64_R_SYM(entry->r_info);
            if (index && !std::strcmp(names + symbols[index].st_name, search.symbol))
                search.changed +=
                    overwrite_pointer(reinterpret_cast<void **>(object.dlpi_addr + entry->r_offset),
                                      search.replacement);
        }
    }
}

int visit_for_imports(dl_phdr_info *object, size_t /*size*/, void *data) {
    auto &search = *static_cast<Search *>(data);
    const char *slash = std::strrchr(object->dlpi_name, '/');
    if (!std::strstr(slash ? slash : object->dlpi_name, search.library))
        return 0;
    for (const auto *header = object->dlpi_phdr; header < object->dlpi_phdr + object->dlpi_phnum;
         header++)
        if (header->p_type == PT_DYNAMIC)
            redirect_in(*object,
                        reinterpret_cast<const ElfW(Dyn) *>(object->dlpi_addr + header->p_vaddr),
                        search);
    return 0;
}

uintptr_t page_of(uintptr_t address) {
    return address & ~static_cast<uintptr_t>(sysconf(_SC_PAGESIZE) - 1);
}

/* The loader protects only the whole pages of this segment. */
int visit_for_protection(dl_phdr_info *object, size_t /*size*/, void *slot) {
    auto address = reinterpret_cast<uintptr_t>(slot);
    for (const auto *header = object->dlpi_phdr; header < object->dlpi_phdr + object->dlpi_phnum;
         header++) {
        uintptr_t start = object->dlpi_addr + header->p_vaddr;
        if (header->p_type == PT_GNU_RELRO && address >= page_of(start) &&
            address < page_of(start + header->p_memsz))
            return 1;
    }
    return 0;
}

} // namespace

bool overwrite_pointer(void **slot, void *value) {
    bool read_only = dl_iterate_phdr(visit_for_protection, slot) != 0;
    void *page = reinterpret_cast<void *>(page_of(reinterpret_cast<uintptr_t>(slot)));
    if (read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0)
        return false;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (read_only)
        mprotect(page, 1, PROT_READ);
    return true;
}

size_t redirect_imports(const char *library, const char *symbol, void *replacement) {
    Search search{library, symbol, replacement, 0};
    dl_iterate_phdr(visit_for_imports, &search);
    return search.changed;
}

} // namespace pageweave
