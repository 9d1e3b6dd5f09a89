/* A cubin is an ELF file. Each kernel has a section of code, and one that lists its parameters. */
#include <elf.h>

#include "bench/simgpu/driver/kernels.h"

enum { SIZED_RECORD = 4, PARAMETER_BANK = 0x0A, PARAMETER = 0x17, LARGE_PARAMETER = 0x45 };

static Elf64_Ehdr header_of(const void *image) {
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    return header;
}

static Elf64_Shdr section_at(const void *image, size_t index) {
    Elf64_Shdr section;
    memcpy(&section, (const char *)image + header_of(image).e_shoff + index * sizeof section,
           sizeof section);
    return section;
}

size_t sim_cubin_size(const void *image) {
    if (strncmp(image, ELFMAG, SELFMAG) != 0)
        return 0;
    Elf64_Ehdr header = header_of(image);
    size_t size = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
    for (size_t i = 0; i < header.e_shnum; i++) {
        Elf64_Shdr section = section_at(image, i);
        if (section.sh_type == SHT_PROGBITS || section.sh_type == SHT_STRTAB)
            size = pw_max(size, section.sh_offset + section.sh_size);
    }
    return size;
}

unsigned sim_cubin_architecture(sim_bytes cubin) {
    enum { FIRST_ABI_WITH_SHIFTED_FLAGS = 8 };
    Elf64_Ehdr header = header_of(cubin.start);
    bool shifted = header.e_ident[EI_ABIVERSION] >= FIRST_ABI_WITH_SHIFTED_FLAGS;
    return header.e_flags >> (shifted ? 8 : 0) & 0xFF;
}

static sim_bytes contents_of(sim_bytes cubin, size_t index) {
    Elf64_Shdr section = section_at(cubin.start, index);
    if (section.sh_offset > cubin.size || section.sh_size > cubin.size - section.sh_offset)
        return (sim_bytes){0};
    return (sim_bytes){cubin.start + section.sh_offset, section.sh_size};
}

static sim_bytes find_section(sim_bytes cubin, const char *prefix, const char *name) {
    Elf64_Ehdr header = header_of(cubin.start);
    if (header.e_shstrndx >= header.e_shnum)
        return (sim_bytes){0};
    sim_bytes names = contents_of(cubin, header.e_shstrndx);
    size_t prefix_size = strlen(prefix), name_size = strlen(name) + 1;
    for (size_t i = 0; names.start && i < header.e_shnum; i++) {
        size_t at = section_at(cubin.start, i).sh_name;
        if (at + prefix_size + name_size <= names.size &&
            !memcmp(names.start + at, prefix, prefix_size) &&
            !memcmp(names.start + at + prefix_size, name, name_size))
            return contents_of(cubin, i);
    }
    return (sim_bytes){0};
}

/* A record has a format, an attribute and a 16-bit value, which may be the size of what follows.
 * Returns where the parameters start in the constant bank. */
static size_t read_parameters(sim_bytes records, sim_layout *layout) {
    size_t base = 0;
    for (size_t at = 0; at + 4 <= records.size; at += 4) {
        if (records.start[at] != SIZED_RECORD)
            continue;
        unsigned attribute = records.start[at + 1];
        size_t first = sim_number_at(records, at + 8, 2);
        if (attribute == PARAMETER_BANK)
            base = first;
        if ((attribute == PARAMETER || attribute == LARGE_PARAMETER) &&
            first < SIM_MAX_PARAMETERS) {
            uint64_t packed = sim_number_at(records, at + 12, 4);
            layout->parameters[first] =
                (sim_parameter){(uint16_t)sim_number_at(records, at + 10, 2),
                                (uint16_t)(attribute == PARAMETER ? packed >> 18 : packed)};
            layout->parameter_count = pw_max(layout->parameter_count, first + 1);
        }
        at += sim_number_at(records, at + 2, 2);
    }
    return base;
}

/* Triton's kernels have plain names, and take only scalars, which have no padding. */
static bool takes_only_scalars(const char *name, const sim_layout *layout) {
    for (size_t i = 0; i < layout->parameter_count; i++)
        if (layout->parameters[i].size > sizeof(void *))
            return false;
    return strncmp(name, "_Z", 2) != 0;
}

bool sim_read_cubin(sim_bytes cubin, unsigned architecture, const char *name, sim_layout *layout) {
    if (cubin.size < sizeof(Elf64_Ehdr) || sim_cubin_size(cubin.start) > cubin.size)
        return false;
    sim_bytes records = find_section(cubin, ".nv.info.", name);
    sim_bytes code = find_section(cubin, ".text.", name);
    if (!records.size || !code.size)
        return false;
    size_t base = read_parameters(records, layout), size = 0;
    for (size_t i = 0; i < layout->parameter_count; i++)
        size = pw_max(size, (size_t)layout->parameters[i].offset + layout->parameters[i].size);

    bool is_plain = takes_only_scalars(name, layout);
    if (!is_plain && (architecture < SIM_OLDEST_DECODED || architecture > SIM_NEWEST_DECODED))
        return false;
    bool *is_pointer = sim_zeroed(size / 8 + 1);
    if (!is_plain)
        sim_trace_addresses((sim_code){code, architecture, base, size, sim_has_clean_slots(name)},
                            is_pointer);
    for (size_t i = 0; i < layout->parameter_count; i++) {
        sim_parameter each = layout->parameters[i];
        for (size_t at = 0; each.offset % 8 == 0 && at + 8 <= each.size; at += 8)
            if (is_plain || is_pointer[(each.offset + at) / 8])
                sim_add_word(layout, i, at);
    }
    free(is_pointer);
    /* Code that shows no pointer may hand the address of its parameters to a function. */
    return is_plain || layout->pointer_count || size <= sizeof(void *) ||
           sim_takes_tensor_list(name);
}
