/* An ordered set of nodes that are embedded in their records: a treap, so each operation takes
 * logarithmic time and allocates nothing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Ordered by key, then by tie. No two nodes of a tree have the same tie. */
typedef struct pw_node {
    uint64_t key, tie;
    struct pw_node *smaller, *larger;
    uint32_t priority;
} pw_node;

/* The record that a node, which is not NULL, is the given member of. */
#define PW_RECORD_OF(node, type, member) ((type *)((uintptr_t)(node)-offsetof(type, member)))

void pw_tree_insert(pw_node **root, pw_node *node);
void pw_tree_remove(pw_node **root, const pw_node *node);

/* The first node at or after a place, and the last at or before it; or NULL. */
pw_node *pw_tree_from(pw_node *root, uint64_t key, uint64_t tie);
pw_node *pw_tree_up_to(pw_node *root, uint64_t key, uint64_t tie);

static inline pw_node *pw_tree_first(pw_node *root) { return pw_tree_from(root, 0, 0); }

static inline pw_node *pw_tree_next(pw_node *root, const pw_node *node) {
    return pw_tree_from(root, node->key, node->tie + 1);
}
