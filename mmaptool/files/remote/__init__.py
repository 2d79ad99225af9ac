"""Files behind URLs: a module for each kind of service, and `objects`, through which `fs` reaches them all."""
