#include "allocator/base/tree.h"

#include "allocator/base/paths.h"

static pw_node **child_towards(pw_node *parent, const pw_node *node) {
    return pw_tree_precedes(parent, node->key, node->tie) ? &parent->larger : &parent->smaller;
}

PW_OFF_PATH void pw_tree_insert(pw_node **root, pw_node *node) {
    node->priority = pw_tree_priority(node);
    pw_node **link = root;
    while (*link && (*link)->priority > node->priority)
        link = child_towards(*link, node);

    pw_node **smaller = &node->smaller, **larger = &node->larger;
    for (pw_node *rest = *link; rest;) {
        if (pw_tree_precedes(rest, node->key, node->tie)) {
            *smaller = rest;
            smaller = &rest->larger;
            rest = rest->larger;
        } else {
            *larger = rest;
            larger = &rest->smaller;
            rest = rest->smaller;
        }
    }
    *smaller = *larger = NULL;
    *link = node;
}

PW_OFF_PATH void pw_tree_remove(pw_node **root, const pw_node *node) {
    pw_node **link = root;
    while (*link != node)
        link = child_towards(*link, node);

    pw_node *smaller = node->smaller, *larger = node->larger;
    while (smaller && larger) {
        if (smaller->priority > larger->priority) {
            *link = smaller;
            link = &smaller->larger;
            smaller = smaller->larger;
        } else {
            *link = larger;
            link = &larger->smaller;
            larger = larger->smaller;
        }
    }
    *link = smaller ? smaller : larger;
}

pw_node *pw_tree_from(pw_node *root, uint64_t key, uint64_t tie) {
    pw_node *found = NULL;
    for (pw_node *node = root; node;) {
        if (pw_tree_precedes(node, key, tie)) {
            node = node->larger;
        } else {
            found = node;
            node = node->smaller;
        }
    }
    return found;
}

pw_node *pw_tree_up_to(pw_node *root, uint64_t key, uint64_t tie) {
    const pw_node place = {.key = key, .tie = tie};
    pw_node *found = NULL;
    for (pw_node *node = root; node;) {
        if (pw_tree_precedes(&place, node->key, node->tie)) {
            node = node->smaller;
        } else {
            found = node;
            node = node->larger;
        }
    }
    return found;
}
