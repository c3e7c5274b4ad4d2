// Python arguments as C++ values. A wrong one throws, and `guarded` turns that into a Python exception.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace halfbyte {

struct PythonError {};  // the exception is set already

template <class... Outputs>
void parse(PyObject* arguments, const char* format, Outputs*... outputs) {
    if (!PyArg_ParseTuple(arguments, format, outputs...)) throw PythonError{};
}

// The bytes of a contiguous array, which stays alive as long as this does.
class View {
  public:
    explicit View(PyObject* array, int flags = PyBUF_SIMPLE) {
        if (PyObject_GetBuffer(array, &view_, flags) < 0) throw PythonError{};
    }
    View(const View&) = delete;
    ~View() { PyBuffer_Release(&view_); }

    template <class Value>
    size_t count() const {
        return view_.len / sizeof(Value);
    }

    template <class Value>
    Value* exactly(size_t expected, const char* name) const {
        if (size_t(view_.len) != expected * sizeof(Value))
            throw std::invalid_argument(std::string("wrong size of ") + name);
        return static_cast<Value*>(view_.buf);
    }

  private:
    Py_buffer view_;
};

// None gives an empty vector.
template <class Value>
std::vector<Value> copy_of(PyObject* array) {
    if (array == Py_None) return {};
    const View view(array);
    const Value* values = view.exactly<Value>(view.count<Value>(), "an array");
    return {values, values + view.count<Value>()};
}

template <class Object>
PyObject* wrap(std::unique_ptr<Object> object) {
    const auto destroy = [](PyObject* capsule) {
        delete static_cast<Object*>(PyCapsule_GetPointer(capsule, Object::kName));
    };
    PyObject* capsule = PyCapsule_New(object.get(), Object::kName, destroy);
    if (capsule) object.release();
    return capsule;
}

template <class Object>
Object& unwrap(PyObject* capsule) {
    void* pointer = PyCapsule_GetPointer(capsule, Object::kName);
    if (!pointer) throw PythonError{};
    return *static_cast<Object*>(pointer);
}

class WithoutGil {
  public:
    WithoutGil() : state_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil&) = delete;
    ~WithoutGil() { PyEval_RestoreThread(state_); }

  private:
    PyThreadState* state_;
};

template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* arguments) {
    try {
        return Function(arguments);
    } catch (const PythonError&) {
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::logic_error& error) {
        PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

}  // namespace halfbyte
