#include "compat/patches.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "adapter.h"
#include "translate.h"

namespace pageweave {
namespace {

const Patch *last_patch;
std::vector<Write> staged_writes;

struct Search {
    const char *library, *symbol;
    void *replacement;
    std::vector<Write> writes;
};

/* The loader relocates these addresses in place on most machines, but not on all. */
template <typename T> const T *dynamic_table(const dl_phdr_info &object, ElfW(Addr) address) {
    return reinterpret_cast<const T *>(address < object.dlpi_addr ? address + object.dlpi_addr
                                                                  : address);
}

void search_in(const dl_phdr_info &object, const ElfW(Dyn) * dynamic, Search &search) {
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
                search.writes.push_back(
                    {reinterpret_cast<void **>(object.dlpi_addr + entry->r_offset),
                     search.replacement});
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
            search_in(*object,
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

bool exchange(Write &write) {
    bool read_only = dl_iterate_phdr(visit_for_protection, write.slot) != 0;
    void *page = reinterpret_cast<void *>(page_of(reinterpret_cast<uintptr_t>(write.slot)));
    if (read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0)
        return false;
    write.value = __atomic_exchange_n(write.slot, write.value, __ATOMIC_ACQ_REL);
    if (read_only)
        mprotect(page, 1, PROT_READ);
    return true;
}

} // namespace

Patch::Patch(const char *row, Stage function) noexcept
    : name(row), stage(function), defined_before(std::exchange(last_patch, this)) {}

void *find_symbol(const char *symbol) {
    void *found = dlsym(RTLD_DEFAULT, symbol);
    TORCH_CHECK(found, "no library defines it");
    return found;
}

std::vector<Write> any_imports(const char *library, const char *symbol, void *replacement) {
    Search search{library, symbol, replacement, {}};
    dl_iterate_phdr(visit_for_imports, &search);
    return std::move(search.writes);
}

std::vector<Write> imports(const char *library, const char *symbol, void *replacement) {
    std::vector<Write> writes = any_imports(library, symbol, replacement);
    TORCH_CHECK(!writes.empty(), *library ? library : "PyTorch", " does not import it");
    return writes;
}

bool exchange_all(std::vector<Write> &writes) {
    auto failed = std::find_if_not(writes.begin(), writes.end(), exchange);
    if (failed != writes.end())
        std::for_each(writes.begin(), failed, exchange);
    return failed == writes.end();
}

void commit_patches(bool (*works)()) {
    std::vector<Write> writes = std::exchange(staged_writes, {});
    TORCH_CHECK(exchange_all(writes), "this process may not change PyTorch's tables");
    const char *failure = reason_for_failure(
        [&] { TORCH_CHECK(!works || works(), "this build of PyTorch goes round the patches"); });
    if (failure)
        exchange_all(writes);
    TORCH_CHECK(!failure, failure);
}

/* Each unit has these of its own. Those that return text return NULL, or what went wrong. */

ADAPTER_EXPORT const char *pageweave_stage_patch(const char *name, const char *symbol,
                                                 PyObject *holder) {
    return reason_for_failure([&] {
        const Patch *patch = last_patch;
        while (patch && std::strcmp(patch->name, name) != 0)
            patch = patch->defined_before;
        TORCH_CHECK(patch, "this release has no use for it");
        for (Write write : patch->stage(symbol, holder))
            staged_writes.push_back(write);
    });
}

ADAPTER_EXPORT const char *pageweave_commit_patches() {
    return reason_for_failure([] { commit_patches(); });
}

ADAPTER_EXPORT void pageweave_discard_patches() { staged_writes.clear(); }

} // namespace pageweave
