/* Mapping another process's block. Its memory counts against that process's limit, not ours. */
#include <unistd.h>

#include "allocator/device.h"
#include "allocator/pages.h"
#include "allocator/ticket.h"

static pageweave_status map_page(const pw_ticket *ticket, size_t position, uintptr_t address) {
    pw_question question = {{[PW_ASKED_DEVICE] = ticket->device,
                             [PW_ASKED_ADDRESS] = ticket->address,
                             [PW_ASKED_SERIAL] = ticket->serial,
                             [PW_ASKED_POSITION] = position}};
    int descriptor = -1;
    CUmemGenericAllocationHandle handle = 0;
    PW_TRY(pw_descriptor_request(ticket->server, &question, &descriptor));
    pageweave_status status = PW_CALL(import_handle, &handle, (void *)(uintptr_t)descriptor,
                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    close(descriptor);
    PW_TRY(status);
    /* The mapping keeps the page. */
    status = PW_CALL(map, address, ticket->page_size, 0, handle, 0);
    pw_driver.release(handle);
    return status;
}

static void unmap(const pw_import *import) {
    for (size_t offset = 0; offset < import->mapped; offset += import->page_size)
        pw_driver.unmap(import->address + offset, import->page_size);
    if (import->address)
        pw_driver.unreserve(import->address, import->size);
}

static pageweave_status map(pw_device *device, const pw_ticket *ticket, pw_import *import) {
    CUdeviceptr address = 0;
    PW_TRY(PW_CALL(reserve, &address, import->size, device->granularity, 0, 0));
    import->address = address;
    for (size_t position = 0; position < ticket->pages; position++) {
        PW_TRY(map_page(ticket, position, address + import->mapped));
        import->mapped += import->page_size;
    }
    pw_lock(&device->lock);
    pageweave_status status = pw_table_reserve(&device->imports)
                                  ? pw_grant_access(device, address, import->size)
                                  : PW_NO_METADATA();
    if (status == PAGEWEAVE_OK)
        pw_table_add(&device->imports, address + ticket->offset, import);
    pw_unlock(&device->lock);
    return status;
}

int pageweave_is_ticket(const pageweave_ticket *ticket) {
    return !memcmp(ticket, PW_TICKET_MARK, strlen(PW_TICKET_MARK));
}

pageweave_status pageweave_import(void **pointer, const pageweave_ticket *given, int device) {
    *pointer = NULL;
    pw_ticket ticket;
    memcpy(&ticket, given, sizeof ticket);
    if (!pageweave_is_ticket(given) || ticket.offset >= ticket.page_size ||
        ticket.pages > PW_LARGEST_REQUEST / ticket.page_size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this is not a ticket from pageweave_export");
    pw_device *target = NULL;
    PW_TRY(pw_device_get(device, &target));
    PW_TRY(pw_context_enter(target->context));
    pw_import *import = calloc(1, sizeof *import);
    pageweave_status status = import ? PAGEWEAVE_OK : PW_NO_METADATA();
    if (import) {
        *import =
            (pw_import){.size = ticket.pages * ticket.page_size, .page_size = ticket.page_size};
        status = map(target, &ticket, import);
        if (status == PAGEWEAVE_OK) {
            *pointer = (void *)(import->address + ticket.offset);
        } else {
            unmap(import);
            free(import);
        }
    }
    pw_context_leave();
    return status == PAGEWEAVE_OK
               ? status
               : PW_FAIL(status, "cannot map memory that was shared: %s", pageweave_last_error());
}

pageweave_status pageweave_close_import(void *pointer) {
    if (pw_forked)
        return PAGEWEAVE_OK;
    pw_device *device = NULL;
    for (int ordinal = 0; (device = pw_device_next(&ordinal));) {
        pw_lock(&device->lock);
        bool is_open = pw_table_find(&device->imports, (uintptr_t)pointer);
        pw_unlock(&device->lock);
        if (!is_open)
            continue;
        /* Forgotten only after all that can fail, so that the caller can try again. */
        PW_TRY(pw_device_await_users(device));
        PW_TRY(pw_context_enter(device->context));
        pw_lock(&device->lock);
        pw_import *import = pw_table_remove(&device->imports, (uintptr_t)pointer);
        pw_unlock(&device->lock);
        if (import)
            unmap(import);
        pw_context_leave();
        if (!import)
            break; /* another thread closed it during the wait */
        free(import);
        return PAGEWEAVE_OK;
    }
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "%p is not from pageweave_import, or was closed",
                   pointer);
}
